"""The operator's own models through the client, and through the OpenAPI document."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch

import hotloop_client
from hotloop_client import AsyncClient, Client
from hotloop_client.torch import julia_loss
from support.own_models import Line
from support.processes import finish, started
from support.remote import TOKEN
from support.server import eventually

pytestmark = pytest.mark.host_independent

_generator = torch.Generator().manual_seed(0)
XS, YS = (torch.randn(5, 4, width, generator=_generator) for width in (3, 1))
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}


def test_a_remote_method_takes_eager_torchs_steps(own, own_url):
    line, twin = own.model("line"), Line()

    async def take_two():
        async with AsyncClient(own_url, token=TOKEN) as client:
            update = (await client.model("line")).update
            return [await update(XS[3], YS[3]), *await update.run(XS[4:], YS[4:])]

    losses = [line.update(XS[0], y=YS[0]), *line.update.run(XS[1:3], YS[1:3])]
    losses += asyncio.run(take_two())
    expected = [Line.update.__wrapped__(twin, x, y).detach() for x, y in zip(XS, YS, strict=True)]
    torch.testing.assert_close(losses, expected)
    (copy := Line()).load_state_dict({k: torch.tensor(x) for k, x in line.state_dict().items()})
    torch.testing.assert_close(copy.state_dict(), twin.state_dict())


def test_results_and_arguments_keep_their_form(own):
    line, sampler = own.model("line"), own.model("sampler")
    positive, negative = line.predict(np.ones((4, 3)), form="pair")
    assert positive.dtype == np.float32 and (positive == -negative).all()
    assert line.look_up(XS[0, :2], [0, 1], [4, 2]).keys() == {"loss", "taken"}
    assert sampler.remember({"a": [1.5], "b": [2.0]}) is None
    assert sampler.remember({"a": [0.0], "b": [0.0]}).tolist() == [3.5]
    with pytest.raises(hotloop_client.InputError, match="must be from 0 to 3") as caught:
        sampler.add(XS[0], [0, 1, 2, 4])
    assert caught.value.field == "times"
    with pytest.raises(AttributeError, match="count, look_up"):
        line.unserved()
    with pytest.raises(hotloop_client.InputTypeError, match="x, y"):
        line.update(1, 2, 3)
    with pytest.raises(hotloop_client.ConflictError, match="operator"):
        own.delete("line")


def test_a_run_shows_its_progress_and_keeps_its_steps_when_stopped(own, own_url):
    seen, sampler = [], own.model("sampler")
    with (
        Client(own_url, token=TOKEN, progress=lambda *x: seen.append(x)) as watching,
        ThreadPoolExecutor(1) as pool,
    ):
        spin = watching.model("sampler").spin
        assert len(spin.run(steps=3)) == 3 and seen[-1] == (3, 3)
        running = pool.submit(spin.run, steps=100_000)
        eventually(lambda: seen[-1][1] == 100_000)
        sampler.stop()
        with pytest.raises(hotloop_client.StoppedError) as caught:
            running.result()
    steps = caught.value.finished_steps
    assert 0 < seen[-1][0] <= steps < 100_000
    assert sampler.describe()["steps"] == steps + 3


def test_a_checkpoint_goes_only_to_a_model_like_its_own(own, tmp_path):
    line, file = own.model("line"), tmp_path / "line.safetensors"
    line.update(XS[0], YS[0])
    line.save(file)
    expected = line.update.run(XS, YS)
    assert line.load_checkpoint(file)["steps"] == 1
    assert torch.equal(line.update.run(XS, YS), expected)
    with pytest.raises(hotloop_client.InputError, match="which the code lacks"):
        own.model("sampler").load_checkpoint(file)


def test_a_julia_loss_gives_torchs_gradients(own):
    w, x = (y.clone().requires_grad_() for y in (XS[1, 0], XS[0]))
    expected = (x @ w).square().sum() + w.square().sum() / 2
    grads = torch.autograd.grad(3 * expected, (w, x))
    ridge = julia_loss(own, "ridge")
    (3 * (loss := ridge(w, x=x))).backward()
    torch.testing.assert_close((loss, w.grad, x.grad), (expected, *grads))
    with torch.no_grad():
        torch.testing.assert_close(ridge(w, x), expected)
    assert (own.losses(), own.loss("ridge").arguments) == (["ridge"], ("w", "x"))
    _, (dx, dw) = own.loss("ridge").value_and_grad(w, x, wrt=["x", 0])
    torch.testing.assert_close((3 * dw, 3 * dx), grads)
    with pytest.raises(hotloop_client.NotFoundError, match="ridge"):
        own.loss("other")


def test_openapi_lists_each_method_with_its_arguments(own, own_url):
    paths = httpx.get(f"{own_url}/openapi.json", trust_env=False).json()["paths"]

    def body(route):
        return paths[f"/v1/models/{route}"]["post"]["requestBody"]["content"]["application/json"]

    assert paths["/v1/models/line/call/update"]["post"]["summary"] == "Take a step towards y."
    ridge = paths["/v1/losses/ridge/grad"]["post"]["requestBody"]["content"]["application/json"]
    assert list(ridge["schema"]["properties"]) == ["w", "x", "wrt"]
    predict = body("line/call/predict")["schema"]
    assert predict["required"] == ["x"]
    assert predict["properties"]["form"] == {
        "type": "string",
        "enum": ["one", "pair"],
        "default": "one",
    }
    times = body("sampler/run/add")["schema"]["properties"]["times"]
    assert (times["description"], times["items"]["items"]["maximum"]) == ("int64[steps, batch]", 3)
    for route in ("sampler/call/add", "sampler/run/add", "sampler/run/train"):
        url, example = f"{own_url}/v1/models/{route}", body(route)["examples"]["sampler"]["value"]
        assert httpx.post(
            url, json=example, headers=AUTHORISED, trust_env=False, timeout=None
        ).is_success


@pytest.mark.slow
@pytest.mark.long
def test_schemathesis_finds_no_server_error(own, own_url, tmp_path):
    # `count` and `spin` would do all the work that a large number asks of them.
    routes = r"/v1/(losses/\w+|models/(line|sampler)/\w+/(?!count|spin))"
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = "--checks", checks, "--phases", "examples,fuzzing", "--max-examples", 4, "--seed", 0
    options += "--include-path-regex", routes, "--header", f"Authorization: Bearer {TOKEN}"
    options += "--suppress-health-check", "all", "--request-timeout", 600
    command = sys.executable, "-m", "schemathesis.cli", "run", f"{own_url}/openapi.json"
    with started(*command, *options, cwd=tmp_path) as process:
        finish(process)
