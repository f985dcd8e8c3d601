"""The clients against a real server. The local classes, or torch, give the expected values."""

import asyncio
import json
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import hotloop
import hotloop_client
from hotloop import _toolchain
from hotloop_client import AsyncClient, Client, Retry
from hotloop_client.torch import embedding_loss, sac_losses
from support.processes import run
from support.remote import TOKEN, free_port, serving

pytestmark = pytest.mark.host_independent

CLIENTS = Path(__file__).parents[2] / "clients"
AGENT = {"obs_dim": 3, "action_dim": 1, "hidden": (16, 16), "batch_size": 8, "buffer_size": 64}
PAIRS = [0, 1, 1], [3, 4, 0], [1, 0, 1]
STEP = [[x] for x in PAIRS]

_random = np.random.default_rng(0)
OBS, NOISE = _random.normal(size=(8, 3)), _random.normal(size=(2, 8, 1))
BATCH = OBS, np.tanh(OBS[:, :1]), OBS[:, 1], OBS[::-1], OBS[:, 2] > 1
TABLES = _random.normal(size=(2, 5, 2))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("state")) as url:
        yield url


@pytest.fixture
def client(url):
    with Client(url, token=TOKEN) as client:
        yield client
        for name in client.models():
            client.delete(name)


def assert_same(actual, expected):
    """Equal in structure, type and every bit."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def use_agent(agent):
    agent.add(*BATCH)
    agent.add([1, 2, 3], [0.5], -1.0, [3, 2, 1], False, truncated=True)
    results = [agent.update(3), agent.update(0), agent.act(OBS), agent.act(OBS[0], True)]
    results += [agent.update(1, indices=[range(8)], noise=NOISE[None]), agent.grad(BATCH, NOISE)]
    agent.load_state_dict({key: x / 2 for key, x in agent.state_dict().items()})
    results += [agent.act(torch.tensor(OBS, requires_grad=True), True), agent.state_dict()]
    names = ["stored", "updates", "alpha", "obs_dim", "action_dim", "lr", "tau", "target_entropy"]
    return results + [getattr(agent, name) for name in names]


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


def test_a_change_that_would_stay_on_this_side_is_refused(client):
    tables, agent = client.create_embedding("t", 5, 2), client.create_sac("a", **AGENT)
    with pytest.raises(ValueError, match="read-only"):
        tables.center[0] = 1
    for model, name in [(tables, "lr"), (tables, "center"), (agent, "gamma"), (agent, "gama")]:
        with pytest.raises(AttributeError):
            setattr(model, name, 0.5)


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


@pytest.mark.parametrize("name", ["007", "1e3", "true", "a.b-c_d", "state", "x" * 64])
def test_a_name_stays_text(client, name):
    assert client.create_embedding(name, 5, 2).name == name
    assert client.models() == [name]


def test_the_servers_refusals_become_exceptions(url, client):
    model = client.create_embedding("tables", 5, 2)
    with pytest.raises(ValueError, match=r"context_ids\[0, 0\] is 9") as caught:
        model.train([[0]], [[9]], [[1]])
    error = caught.value
    assert (error.status, error.code, error.field) == (422, "invalid", "context_ids")
    with pytest.raises(hotloop_client.LimitError, match="max_model_bytes"):
        client.create_embedding("huge", 10**7, 1000)
    with pytest.raises(hotloop_client.ConflictError):
        client.create_embedding("tables", 6, 2)
    with pytest.raises(hotloop_client.ConflictError):
        client.sac("tables")
    with pytest.raises(hotloop_client.NotFoundError):
        client.delete("nobody")
    model.load_state_dict(dict.fromkeys(("center", "context"), np.full((5, 2), 1e30)))
    with pytest.raises(hotloop_client.DivergenceError):
        model.train(*STEP)
    with Client(url, token="wrong") as stranger, pytest.raises(hotloop_client.AuthenticationError):
        stranger.models()


class LosesFirstReplies(httpx.HTTPTransport):
    """Delivers every request, but breaks the connection on every other reply."""

    sent = 0

    def handle_request(self, request):
        response = super().handle_request(request)
        self.sent += 1
        if self.sent % 2:
            response.close()
            raise httpx.ReadError("lost")
        return response


def test_a_request_whose_reply_is_lost_is_applied_once(url):
    options = {"retry": Retry(first_wait=0), "httpx_options": {"transport": LosesFirstReplies()}}
    with Client(url, token=TOKEN, **options) as client:
        remote = use_agent(client.create_sac("agent", **AGENT))
        assert_same(remote, use_agent(hotloop.SAC(**AGENT)))
        client.delete("agent")


@pytest.mark.slow
def test_a_call_waits_out_a_killed_server(tmp_path):
    port, local = free_port(), hotloop.Embedding(5, 2)
    client = Client(f"http://127.0.0.1:{port}", token=TOKEN, retry=Retry(300, max_wait=0.5))
    with client, ThreadPoolExecutor(1) as pool:
        with serving(tmp_path, port):
            model = client.create_embedding("tables", 5, 2)
            assert_same(model.train(*STEP), local.train(*STEP))
        waiting = pool.submit(model.train, *STEP)
        with serving(tmp_path, port):
            assert_same(waiting.result(), local.train(*STEP))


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


# In both examples z is 0, so the loss is log 2, and center's row 0 gets -1/2 of context's [0, 2].
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_example_runs(url, client):
    printed = run("sh", CLIENTS / "examples" / "curl.sh", url, HOTLOOP_TOKEN=TOKEN, no_proxy="*")
    gradient, _, _, first, again, _, about = map(json.loads, printed.stdout.strip().splitlines())
    assert gradient["loss"] == pytest.approx(np.log(2))
    assert gradient["d_center"] == [[0, -1], [0, 0]]
    assert (first, about["updates"], client.models()) == (again, 3, [])


@pytest.mark.slow
def test_the_julia_example_runs(url, client):
    command = _toolchain.find_julia().executable, "--startup-file=no", "-O0"
    example = CLIENTS / "examples" / "client.jl"
    lines = run(*command, example, url, HOTLOOP_TOKEN=TOKEN, no_proxy="*").stdout.splitlines()
    loss, d_center, losses = (json.loads(line.partition("=")[2]) for line in lines)
    assert (loss, d_center) == (pytest.approx([np.log(2)]), [0, -1, 0, 0])
    steps = [[x] * 20 for x in ([0, 1, 2], [3, 4, 0], [1, 0, 1])]
    assert losses == hotloop.Embedding(5, 2, "adam").train(*steps).tolist()
    assert client.models() == []


def test_the_wheel_needs_only_httpx_and_numpy(url, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CLIENTS)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read("hotloop_client-0.1.0.dist-info/METADATA").decode().splitlines()
    needs = [x for x in metadata if x.startswith("Requires-Dist") and "extra" not in x]
    assert [x.split()[1][:5] for x in needs] == ["httpx", "numpy"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["hotloop", "torch", "jax", "safetensors", "juliacall"]))
import hotloop_client
assert ".whl" in hotloop_client.__file__
print(hotloop_client.Client({url!r}).embedding_grad([[0.0]], [[0.0]], [0], [0], [1])[0])
"""
    printed = run(sys.executable, "-c", code, PYTHONPATH=wheel, HOTLOOP_TOKEN=TOKEN)
    assert float(printed.stdout) == pytest.approx(np.log(2))
