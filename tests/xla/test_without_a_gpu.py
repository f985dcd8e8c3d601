"""What `fuse` does for CUDA, as far as stand-ins on the CPU can show it."""

import pytest
import torch

import hotloop
from hotloop import _bridge
from hotloop._fuse import graph
from hotloop._fuse.capture import step_draws
from hotloop._xla import store
from support.fuse_ops import aten, call, evaluate
from support.fusing import Twins, assert_same, batches, plain

pytestmark = pytest.mark.host_independent


class CudaGenerator:
    """The state of torch's own: a seed, and an offset that must be a multiple of 4."""

    device = torch.device("cuda")

    def manual_seed(self, seed):
        self._seed, self._offset = seed, 0

    def initial_seed(self):
        return self._seed

    def get_offset(self):
        return self._offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self._offset = offset


@pytest.fixture
def cuda(monkeypatch):
    """The generator of a GPU on which `randn` is taken to draw."""
    generator = CudaGenerator()
    generator.manual_seed(2**64 - 1)
    monkeypatch.setattr(
        step_draws,
        "default_generator",
        lambda operation: generator if operation.name == "randn" else torch.default_generator,
    )
    return generator


def test_a_gpus_draws_follow_its_generator_however_steps_form_calls(cuda):
    draw, on_cpu = hotloop.fuse(lambda: torch.randn(3) - torch.randn(3)), torch.get_rng_state()
    together = draw.run(steps=12)
    cuda.manual_seed(2**64 - 1)
    assert_same(torch.stack([draw() for _ in range(12)]), together)
    cuda.manual_seed(1)
    assert len({*together.flatten().tolist(), *draw().tolist()}) == 39
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_a_step_that_draws_on_both_follows_both_and_gives_back_unused_seeds(cuda):
    @hotloop.fuse
    def draw(x):
        torch._assert_async(x > 0)
        return torch.rand(2) + torch.randn(2)

    def drawn(cpu, gpu):
        torch.manual_seed(cpu), cuda.manual_seed(gpu)
        return draw.run(torch.ones(3))

    first = drawn(1, 1)
    assert not (first == drawn(1, 2)).any() and not (first == drawn(2, 1)).any()
    torch.manual_seed(1), cuda.manual_seed(1)
    with pytest.raises(hotloop.InputError, match="step 2"):
        draw.run(torch.tensor([1.0, 1, -1, 1]))
    assert_same(draw(torch.ones(())), first[2])


def test_pinning_is_a_copy():
    step, x = graph.Graph(), torch.randn(3)
    assert_same(evaluate(step, {"y": call(step, aten._pin_memory.default, x)})["y"][0], x)


def test_recording_a_stream_changes_nothing():
    @hotloop.fuse
    def step(x):
        y = x + 1
        y.record_stream(torch.Stream("cpu"))
        return y

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("record_stream", lambda tensor, stream: None, "CPU")
        assert step(torch.ones(2)).tolist() == [2, 2]


def test_a_step_that_the_folder_lacks_is_left_there_for_a_machine_with_julia(tmp_path, monkeypatch):
    monkeypatch.setenv(store.FOLDER, str(tmp_path))
    graph.compiled.cache_clear()
    try:
        for _ in range(3):  # a first step may differ from the later ones
            with monkeypatch.context() as without_julia:
                without_julia.delattr(_bridge, "_library")
                try:
                    return Twins(plain, backend="xla").exercise(*batches(8))
                except hotloop.SetupError as error:
                    assert "lacks this release's program for this fused step" in str(error)
            store.print_wanted(tmp_path)
        raise AssertionError("The folder never has all of the step's programs.")
    finally:
        assert list(tmp_path.glob("*.wanted"))
        graph.compiled.cache_clear()
