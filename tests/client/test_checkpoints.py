"""Whole checkpoints move between remote and local models, and progress is reported."""

import asyncio

import httpx
import pytest

import hotloop
import hotloop_client
from client.helpers import AGENT, BATCH, STEP, URL, assert_same
from hotloop_client import AsyncClient, Client, Retry
from support.remote import TOKEN

pytestmark = pytest.mark.host_independent


def test_training_goes_on_bit_for_bit_in_either_direction(client, tmp_path):
    remote, file = client.create_sac("agent", **AGENT), tmp_path / "agent.safetensors"
    remote.add(*BATCH)
    remote.update(3)
    remote.save(file)
    local = hotloop.SAC.load(file)
    assert_same(local.update(2), remote.update(2))
    local.gamma = 0.5
    local.save(file)
    other = client.create_sac("other", **AGENT, seed=7)
    assert other.load_checkpoint(file)["updates"] == 5
    assert other.gamma == 0.5
    assert_same(other.update(2), local.update(2))


def test_the_async_client_moves_a_checkpoint_of_several_pieces(url, client, tmp_path):
    local, file = hotloop.Embedding(30_000, 8, "adam"), tmp_path / "words.safetensors"
    local.train(*STEP)
    local.save(file)

    async def there_and_back():
        async with AsyncClient(url, token=TOKEN) as remote:
            words = await remote.create_embedding("words", 30_000, 8, optimizer="adam")
            await words.load_checkpoint(file)
            await words.save(tmp_path / "copy")

    asyncio.run(there_and_back())
    assert (tmp_path / "copy").read_bytes() == file.read_bytes()


def test_a_file_that_does_not_fit_changes_nothing(client, tmp_path):
    words, file = client.create_embedding("words", 5, 2), tmp_path / "file"
    before, spoilt = words.state_dict(), hotloop.Embedding(5, 2, seed=1)
    spoilt.save(file)
    whole = file.read_bytes()
    spoilt.center[0] = float("nan")
    faults = {
        "not finite": lambda: spoilt.save(file),
        "vocab is 6": lambda: hotloop.Embedding(6, 2).save(file),
        "kind 'SAC'": lambda: hotloop.SAC(**AGENT).save(file),
        "cut short": lambda: file.write_bytes(whole[:-1]),
        "checksum": lambda: file.write_bytes(whole[:-1] + b"x"),
        "not a hotloop checkpoint": lambda: file.write_bytes(b""),
        "Could not read": file.unlink,
    }
    for message, spoil in faults.items():
        spoil()
        with pytest.raises(hotloop_client.InputError, match=message):
            words.load_checkpoint(file)
    assert_same(words.state_dict(), before)


def test_a_broken_download_is_tried_again_and_never_replaces_the_file(tmp_path):
    def broken():
        yield b"half"
        raise httpx.ReadError("gone")

    about = {"name": "a", "kind": "sac", "options": {}}
    bodies = [{"json": about}, *({"content": broken()} for _ in range(3)), {"content": b"whole"}]
    transport = httpx.MockTransport(lambda request: httpx.Response(200, **bodies.pop(0)))
    client = Client(URL, retry=Retry(2, first_wait=0), httpx_options={"transport": transport})
    (file := tmp_path / "file").write_bytes(b"old")
    agent = client.sac("a")
    with pytest.raises(hotloop_client.TransportError):
        agent.save(file)
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (b"old", [file])
    agent.save(file)
    assert file.read_bytes() == b"whole"


def test_the_async_client_reports_only_its_own_progress(url, client):
    client.create_sac("agent", **AGENT).add(*BATCH)
    seen = []

    async def watch():
        async with AsyncClient(url, token=TOKEN, progress=lambda *x: seen.append(x)) as remote:
            agent = await remote.sac("agent")
            first = asyncio.create_task(agent.update(100_000))
            second = asyncio.create_task(agent.update(99_999))
            while not seen:
                await asyncio.sleep(0.01)
            await agent.stop()
            await asyncio.gather(first, second, return_exceptions=True)

    asyncio.run(watch())
    assert 0 < seen[0][0] <= seen[0][1]
    assert len({total for _, total in seen}) == 1
