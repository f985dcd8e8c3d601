"""Recurrent layers and packed sequences, beside eager torch."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import hotloop
from support.fusing import Twins, on_both_back_ends, refused

pytestmark = pytest.mark.host_independent


def training(make_layer, results_of):
    """Makes a step that descends a loss of all of `results_of(layer, *batch)`."""

    def make():
        layer = make_layer()
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        def step(*batch):
            optimizer.zero_grad()
            results = tree_leaves(results_of(layer, *batch))
            sum(x.sin().mean() for x in results).backward()
            optimizer.step()
            return [x.detach() for x in results]

        return SimpleNamespace(layer=layer, step=step)

    return make


def call(layer, *batch):
    return layer(*batch)


def draws(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


LAYERS = {
    "deep": (lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2), [draws(5, 2, 3)]),
    "shared by threads": (lambda: nn.LSTM(3, 32, batch_first=True), [draws(32, 6, 3)]),
    "given state": (lambda: nn.GRU(3, 4, bidirectional=True), [draws(5, 3, 3), draws(2, 3, 4)]),
    "unbatched": (lambda: nn.RNN(3, 4, 2, "relu", bias=False), [draws(6, 3), draws(2, 4)]),
    "float64": (lambda: nn.RNN(1, 1).double(), [draws(4, 2, 1, dtype=torch.float64)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_as_in_eager_torch(name):
    make_layer, batch = LAYERS[name]
    Twins(training(make_layer, call))(*batch)


def twice(layer, x):
    y = layer(x)[0]
    y.sum().backward(retain_graph=True)
    return y


def penalised(layer, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)


def with_target(layer, x):
    with torch.no_grad():
        target = layer(x.flip(0))[1]
    return layer(x, target)[1]


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


@pytest.mark.parametrize("results_of", [twice, penalised, with_target, checkpointed])
def test_autograd_treats_a_loop_as_it_does_the_steps(results_of):
    Twins(training(lambda: nn.GRU(2, 3), results_of))(draws(4, 2, 2))


def test_dropout_between_layers_passes_verification():
    s = training(lambda: nn.LSTM(2, 3, 2, dropout=0.5, batch_first=True), call)()
    hotloop.fuse(s.step, verify=True)(draws(3, 4, 2))


def test_a_longer_sequence_makes_no_longer_program():
    def kernels(length):
        fused = hotloop.fuse(training(lambda: nn.GRU(2, 3), call)().step)
        fused(draws(length, 2, 2))
        return fused.profile(draws(length, 2, 2), steps=1).operations

    short, long = kernels(8), kernels(80)
    assert sum(x.calls for x in long) <= sum(x.calls for x in short) + 2
    assert [x.detail[:8] for x in long if x.kind == "loop"] == ["80 times"] * 2


def packed(layer, x, lengths, total_length=7):
    sequences = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    outputs, states = layer(sequences)
    return pad_packed_sequence(outputs, True, -1.0, total_length), states


@on_both_back_ends
def test_packed_lengths_change_with_no_new_recording(backend):
    twins = Twins(training(lambda: nn.LSTM(2, 3, bidirectional=True), packed), backend=backend)
    for lengths in ([2, 5, 1], [3, 3, 4], [1, 1, 1], [4, 2, 5]):
        x, lengths = draws(3, 5, 2), torch.tensor(lengths)
        x[torch.arange(5) >= lengths[:, None]] = torch.nan
        twins(x, lengths)
    assert twins.fused.recordings <= 2  # a first step makes the gradients


def test_padding_ends_at_the_longest_sequence():
    twins = Twins(training(lambda: nn.RNN(2, 3), lambda *args: packed(*args, None)))
    for lengths in ([2, 4], [3, 1], [4, 4]):
        twins(draws(2, 4, 2), torch.tensor(lengths))


def test_bad_lengths_stop_the_step():
    fused = hotloop.fuse(
        lambda x, n: pad_packed_sequence(pack_padded_sequence(x, n), total_length=3)[0]
    )
    fused(draws(4, 2), torch.tensor([3, 1]))
    for lengths, message in [
        ([2, 0], "from 1 to 4"),
        ([5, 1], "from 1 to 4"),
        ([1, 2], "decreasing order"),
        ([4, 1], "total_length of 3"),
    ]:
        with pytest.raises(hotloop.InputError, match=message):
            fused(draws(4, 2), torch.tensor(lengths))


@pytest.mark.parametrize(
    "use",
    [
        lambda p: p.data.mean(),  # here
        lambda p: p.data.shape[0],  # here
        lambda p: len(p.data),  # here
        lambda p: torch.cat([p.data, p.data]),  # here
        lambda p: p.batch_sizes[1],  # here
    ],
)
def test_what_depends_on_the_packed_size_is_refused(use):
    def step(x, lengths):
        return use(pack_padded_sequence(x, lengths))

    refused(step, SimpleNamespace(), draws(4, 2), torch.tensor([3, 1]), match="PackedSequence")


def test_a_packed_sequence_can_neither_enter_nor_leave():
    layer, batch = nn.LSTM(2, 3), (draws(4, 2, 2), torch.tensor([3, 1]))
    with pytest.raises(hotloop.HotloopError, match="PackedSequence"):
        hotloop.fuse(pack_padded_sequence)(*batch)
    with pytest.raises(hotloop.HotloopError, match="PackedSequence"):
        hotloop.fuse(lambda p, h: layer(p, (h, h))[1])(pack_padded_sequence(*batch), draws(1, 2, 3))
