"""Remote models, blocking or async, have the members and results of the local classes."""

import asyncio
import inspect

import numpy as np
import pytest
import torch

import hotloop
import hotloop_client
import hotloop_client as remote
from client.helpers import (
    AGENT,
    BATCH,
    NOISE,
    OBS,
    PAIRS,
    STEP,
    TABLES,
    assert_same,
    use_agent,
)
from hotloop_client import AsyncClient
from support.remote import TOKEN

pytestmark = pytest.mark.host_independent


def parameters(owner, name):
    member = inspect.getattr_static(owner, name)
    if not inspect.isfunction(member):
        return type(member)
    return [(x.name, x.kind, x.default) for x in inspect.signature(member).parameters.values()]


@pytest.mark.parametrize("name", ["Client", "SAC", "Embedding", "Model", "Loss"])
def test_the_async_classes_mirror_the_sync_ones(name):
    def public(owner):
        names = [x for x in dir(owner) if not x.startswith("_")]
        return {x.replace("aclose", "close"): parameters(owner, x) for x in names}

    assert public(getattr(remote, f"Async{name}")) == public(getattr(remote, name))


@pytest.mark.parametrize("name", ["SAC", "Embedding"])
def test_a_remote_model_has_the_local_ones_members(name):
    local, ours = getattr(hotloop, name), getattr(remote, name)
    missing = {x for x in dir(local) if not x.startswith("_")} - set(dir(ours))
    assert missing <= {"load", "to_torch", "export", "profile", "backend", "device"}
    for method in {"add", "act", "update", "load_state_dict", "train"} & set(dir(local)):
        assert parameters(ours, method) == parameters(local, method)


def test_a_remote_agent_equals_a_local_one(client):
    assert_same(use_agent(client.create_sac("agent", **AGENT)), use_agent(hotloop.SAC(**AGENT)))
    assert client.sac("agent").updates == 4


def test_remote_tables_equal_local_ones(client):
    remote, local = client.create_embedding("tables", np.int64(5), 2), hotloop.Embedding(5, 2)
    assert_same(remote.train(*STEP), local.train(*STEP))
    for name in ("center", "context", "steps", "vocab", "dim", "optimizer", "lr"):
        assert_same(getattr(remote, name), getattr(local, name))
    assert_same(remote.grad(*PAIRS), hotloop.embedding_grad(local.center, local.context, *PAIRS))
    remote.load_state_dict({"center": np.ones((5, 2)), "context": np.zeros((5, 2))})
    assert (client.embedding("tables").center == 1).all()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_a_stateless_gradient_comes_back_in_the_callers_kind(client, kind, sparse):
    arguments = kind(TABLES[0]), kind(TABLES[1]), *PAIRS
    expected = hotloop.embedding_grad(*arguments, sparse=sparse)
    assert_same(client.embedding_grad(*arguments, sparse=sparse), expected)


def test_the_async_client_gives_the_same_results(url, client):
    local = hotloop.SAC(**AGENT)
    local.add(*BATCH)

    async def use():
        async with AsyncClient(url, token=TOKEN) as remote:
            await remote.wait_until_ready()
            agent = await remote.create_sac("agent", **AGENT)
            tables = await remote.create_embedding("tables", 5, 2)
            await agent.add(*BATCH)
            await asyncio.gather(*(tables.train(*STEP) for _ in range(20)))
            assert_same(await agent.update(3), local.update(3))
            assert_same(await agent.act(OBS), local.act(OBS))
            gradient = await remote.sac_grad(await agent.state_dict(), BATCH, NOISE)
            assert_same(gradient, local.grad(BATCH, NOISE))
            assert (await agent.updates, await tables.steps) == (3, 20)
            with pytest.raises(hotloop_client.NotFoundError):
                await remote.sac("nobody")

    asyncio.run(use())
