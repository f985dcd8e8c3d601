"""Remote losses backpropagate as torch's own do."""

import pytest
import torch

import hotloop
import hotloop_client
from client.helpers import (
    AGENT,
    BATCH,
    NOISE,
    PAIRS,
    TABLES,
    assert_same,
)
from hotloop_client.torch import embedding_loss, sac_losses

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize(("tied", "sparse"), [(False, False), (True, False), (False, True)])
def test_a_remote_embedding_loss_backpropagates_like_torchs_own(client, tied, sparse):
    def gradients(loss_of):
        tables = [torch.tensor(x, requires_grad=True) for x in TABLES[: 2 - tied]]
        loss = loss_of(tables[0], tables[-1])
        (3 * loss**2).backward()
        return loss, [x.grad for x in tables]

    def own(center, context):
        z = (center[PAIRS[0]] * context[PAIRS[1]]).sum(-1)
        return torch.nn.functional.binary_cross_entropy_with_logits(z, z.new_tensor(PAIRS[2]))

    loss, grads = gradients(lambda *x: embedding_loss(client, *x, *PAIRS, sparse=sparse))
    assert all(x.is_sparse == sparse for x in grads)
    torch.testing.assert_close((loss, [x.to_dense() for x in grads]), gradients(own))


def test_each_remote_sac_loss_reaches_only_what_it_trains(client):
    local = hotloop.SAC(**AGENT)
    values, grads = local.grad(BATCH, NOISE)
    params = {key: torch.tensor(x, requires_grad=True) for key, x in local.state_dict().items()}
    losses = sac_losses(client, params, BATCH, NOISE)
    assert {name: x.item() for name, x in losses.items()} == values
    losses["actor_loss"].backward()
    assert all((x.grad is not None) == key.startswith("actor.") for key, x in params.items())
    (losses["critic_loss"] + losses["alpha_loss"]).backward()
    assert_same({key: x.grad.numpy() for key, x in params.items() if x.grad is not None}, grads)


def test_a_remote_loss_refuses_bad_ids_and_second_derivatives(client):
    table = torch.tensor(TABLES[0], requires_grad=True)
    with pytest.raises(hotloop_client.InputError, match=r"center_ids\[1\] is -1"):
        embedding_loss(client, table, table, [0, -1], [0, 0], [1, 1])
    with pytest.raises(hotloop_client.HotloopError, match="second derivative"):
        torch.autograd.grad(embedding_loss(client, table, table, *PAIRS), table, create_graph=True)
