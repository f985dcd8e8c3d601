"""Watching and stopping an update, and recovering a damaged model, from both clients."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import hotloop_client
from client.helpers import (
    AGENT,
    BATCH,
)
from hotloop_client import AsyncClient, Client
from support.owners import ask, stored_owner
from support.remote import TOKEN, serving
from support.server import eventually
from support.service_data import ONE_STEP, WORDS

pytestmark = pytest.mark.host_independent


LONG = {**AGENT, "hidden": (256, 256), "batch_size": 256}  # 100,000 steps take minutes.


def test_an_update_can_be_watched_and_stopped_from_another_thread(client):
    agent = client.create_sac("agent", **LONG)
    agent.add(*BATCH)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(agent.update, 100_000)
        eventually(lambda: (agent.describe()["running"] or {}).get("finished_steps"))
        assert agent.stop()["running"] is None
    with pytest.raises(hotloop_client.StoppedError) as caught:
        update.result()
    assert 0 < caught.value.finished_steps == agent.updates < 100_000


def test_an_update_can_be_stopped_from_another_task(url, client):
    async def use():
        async with AsyncClient(url, token=TOKEN) as remote:
            agent = await remote.create_sac("agent", **LONG)
            await agent.add(*BATCH)
            update = asyncio.create_task(agent.update(100_000))
            while not (update.done() or (await agent.describe())["running"]):
                await asyncio.sleep(0.05)
            stopped = await agent.stop()
            with pytest.raises(hotloop_client.StoppedError) as caught:
                await update
            assert caught.value.finished_steps == stopped["updates"] < 100_000

    asyncio.run(use())


def test_damaged_models_are_listed_and_recovered(tmp_path):
    for name in "ab":
        owner = stored_owner(tmp_path / "models" / name)
        ask(owner, "create", WORDS)
        for _ in range(2):
            ask(owner, "train", ONE_STEP)
        owner.close()
        journal = tmp_path / "models" / name / "journal"
        journal.write_bytes(journal.read_bytes()[:-1])

    async def recover_b():
        async with AsyncClient(url, token=TOKEN) as remote:
            assert await remote.damaged_models() == ["b"]
            assert (await remote.recover("b"))["steps"] == 1

    with serving(tmp_path) as url, Client(url, token=TOKEN) as client:
        assert (client.models(), client.damaged_models()) == ([], ["a", "b"])
        with pytest.raises(hotloop_client.DamagedModelError, match="cut short"):
            client.embedding("a")
        assert client.recover("a")["steps"] == 1
        asyncio.run(recover_b())
        assert (client.models(), client.damaged_models()) == (["a", "b"], [])
