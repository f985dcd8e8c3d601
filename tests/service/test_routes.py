"""The routes, formats, guards and limits of `hotloop serve`."""

import json
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import numpy as np
import pytest
from safetensors.numpy import load, save

from support import sac_data
from support.processes import finish, started
from support.server import BINARY, SERVE, error_of, serving

pytestmark = pytest.mark.host_independent

GRAD = "/v1/embedding/grad"
JSON = {"Content-Type": "application/json"}
AGENT = {"kind": "sac", "obs_dim": sac_data.OBS, "action_dim": sac_data.ACT, "hidden": [16, 9]}
AGENT |= {"batch_size": sac_data.BATCH, "buffer_size": sac_data.CAPACITY}
WORDS = {"kind": "embedding", "vocab": 2, "dim": 2}
PAIRS = {
    "center": np.array([[1.0, 2.0], [0.5, -1.0]]),
    "context": np.array([[0.0, 1.0], [2.0, 0.25]]),
    "center_ids": np.array([0, 0, 1]),
    "context_ids": np.array([1, 0, 1]),
    "labels": np.array([1.0, 0.0, 1.0]),
}


def listed(arrays):
    return {name: np.asarray(x).tolist() for name, x in arrays.items()}


def post(client, path, arrays, metadata=None, method="POST"):
    body = save({name: np.array(x) for name, x in arrays.items()}, metadata)
    reply = client.request(method, path, content=body, headers={"Content-Type": BINARY})
    assert reply.is_success, reply.text
    return load(reply.content) if reply.content else None


def new_agent(client, name):
    path = f"/v1/models/{name}"
    assert client.put(path, json=AGENT).status_code == 201
    assert post(client, f"{path}/transitions", sac_data.transitions(50)) == {"stored": 50}
    return path


@pytest.fixture(scope="module")
def client():
    limits = "--max-body-bytes", 2**20, "--max-json-bytes", 2**18, "--max-steps", 10**6
    with serving(*limits, "--max-queue", 8, "--max-silence-seconds", 2) as (_, client):
        yield client


def test_embedding_gradients_match_the_formula_in_both_formats(client):
    u, v = PAIRS["center"][PAIRS["center_ids"]], PAIRS["context"][PAIRS["context_ids"]]
    z, d_center = (u * v).sum(1), np.zeros((2, 2))
    slope = (1 / (1 + np.exp(-z)) - PAIRS["labels"]) / 3
    np.add.at(d_center, PAIRS["center_ids"], slope[:, None] * v)
    loss = np.mean(np.logaddexp(0, z) - PAIRS["labels"] * z)
    for reply in post(client, GRAD, PAIRS), client.post(GRAD, json=listed(PAIRS)).json():
        np.testing.assert_allclose(reply["loss"], loss, rtol=1e-12)
        np.testing.assert_allclose(reply["d_center"], d_center, rtol=1e-12)
    in_metadata, as_tensor = (PAIRS, {"sparse": "true"}), (PAIRS | {"sparse": True},)
    for sparse in post(client, GRAD, *in_metadata), post(client, GRAD, *as_tensor):
        assert sparse["d_center/ids"].tolist() == [0, 1]
        np.testing.assert_allclose(sparse["d_center/rows"], d_center, rtol=1e-12)


@pytest.mark.parametrize(
    ("accept", "expected"),
    [("*/*", "application/json"), (BINARY, BINARY), (f"application/json;q=0.1, {BINARY}", BINARY)],
)
def test_the_reply_follows_accept(client, accept, expected):
    reply = client.post(GRAD, json=listed(PAIRS), headers={"Accept": accept})
    assert (reply.status_code, reply.headers["Content-Type"]) == (200, expected)


def test_a_served_agent_equals_a_local_one(client):
    path, local = new_agent(client, "twin"), sac_data.filled_agent()
    np.testing.assert_equal(post(client, f"{path}/update", {}, {"steps": "7"}), local.update(7))
    obs = np.ones(sac_data.OBS, np.float32)
    for _ in range(5):  # the later ones run on the event loop
        np.testing.assert_equal(post(client, f"{path}/act", {"obs": obs})["action"], local.act(obs))
    state = load(client.get(f"{path}/state", headers={"Accept": BINARY}).content)
    np.testing.assert_equal(state, local.state_dict())

    batch, noise = sac_data.transitions(6), np.random.default_rng(0).normal(size=(2, 6, 2))
    losses, grads = local.grad(batch, noise)
    expected = {f"losses/{k}": x for k, x in losses.items()}
    expected |= {f"grads/{k}": x for k, x in grads.items()}
    body = {f"batch/{k}": x for k, x in batch.items()} | {"noise": noise}
    np.testing.assert_equal(post(client, f"{path}/grad", body), expected)
    params = {f"params/{k}": x for k, x in state.items()}
    np.testing.assert_equal(post(client, "/v1/sac/grad", body | params), expected)

    other = sac_data.new_agent(seed=1).state_dict()
    post(client, f"{path}/state", other, method="PUT")
    np.testing.assert_equal(client.get(f"{path}/state").json(), other)


def test_a_model_is_created_once_and_can_be_deleted(client):
    path = "/v1/models/life"
    assert [client.put(path, json=WORDS).status_code for _ in range(2)] == [201, 200]
    assert error_of(client.put(path, json=WORDS | {"dim": 3})) == (409, "exists", "name")
    assert error_of(client.post(f"{path}/update", json={})) == (409, "wrong_kind", "name")
    before, half_bad = client.get(f"{path}/state").json(), {"center": [[1, 1]] * 2, "context": [1]}
    assert error_of(client.put(f"{path}/state", json=half_bad)) == (422, "invalid", "context")
    assert client.get(f"{path}/state").json() == before
    assert "life" in client.get("/v1/models").json()["models"]
    assert client.delete(path).status_code == 204
    assert error_of(client.get(path)) == (404, "not_found", "name")


def test_every_documented_example_works(client):
    paths, sent = client.get("/openapi.json").json()["paths"], 0
    for path, methods in paths.items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            for name, example in content.get("application/json", {}).get("examples", {}).items():
                reply = client.request(method, path.format(name=name), json=example["value"])
                assert reply.is_success, (path, reply.text)
                sent += 1
    assert sent == 11


def test_the_docs_page_uses_only_this_server(client):
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert links and all(x.startswith("/") and client.get(x).is_success for x in links)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"context_ids": [1, 0, 2]}, "context_ids"),
        ({"labels": [1, 0, "1"]}, "labels"),
        ({"center": [[1, 2], [3]]}, "center"),
        ({"center": [[1, 2], [3, float("nan")]]}, "center"),
        ({"center_ids": [0, 0, 10**30]}, "center_ids"),
        ({"sparse": "yes"}, "sparse"),
        ({"lables": []}, "lables"),
    ],
)
def test_an_error_names_its_field(client, change, field):
    reply = client.post(GRAD, content=json.dumps(listed(PAIRS) | change), headers=JSON)
    assert error_of(reply) == (422, "invalid", field)


def test_damaged_bodies_are_refused(client):
    random = np.random.default_rng(0)
    for kind, whole in (
        (BINARY, save(PAIRS)),
        ("application/json", json.dumps(listed(PAIRS)).encode()),
    ):
        for place in random.integers(1, len(whole), 100):
            cut = client.post(GRAD, content=whole[:place], headers={"Content-Type": kind})
            assert cut.status_code == 400
            changed = whole[:place] + random.bytes(1) + whole[place + 1 :]
            reply = client.post(GRAD, content=changed, headers={"Content-Type": kind})
            assert reply.status_code in (200, 400, 422)


@pytest.mark.parametrize("name", ["%2e%2e", ".hidden", "a%00", "a%0A", "a%5Cb", "x" * 65])
def test_a_name_cannot_be_a_path(client, name):
    assert error_of(client.put(f"/v1/models/{name}", json=WORDS)) == (422, "invalid", "name")


def test_limits_refuse(client):
    streamed = client.post(
        GRAD, content=iter([bytes(2**16)] * 17), headers={"Content-Type": BINARY}
    )
    assert error_of(streamed) == (413, "too_large", "body")
    assert client.post(GRAD, content=bytes(2**18 + 1), headers=JSON).status_code == 413
    assert error_of(client.post(GRAD, content="[" * 10**5, headers=JSON)) == (422, "limit", "body")
    for body, field in [
        (WORDS | {"vocab": 2**31 - 1}, "vocab"),
        (AGENT | {"buffer_size": 2**40}, "buffer_size"),
        (AGENT | {"n_critics": 64}, "hidden"),
    ]:
        assert error_of(client.put("/v1/models/huge", json=body)) == (422, "limit", field)
    steps = client.post(f"{new_agent(client, 'bounded')}/update", json={"steps": 10**6 + 1})
    assert error_of(steps) == (422, "limit", "steps")
    assert "\nhotloop_buffered_bytes 0\n" in client.get("/metrics").text


def test_a_body_that_stops_arriving_times_out(client):
    head = f"POST {GRAD} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {BINARY}\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as link:
        link.sendall(f"{head}Content-Length: 9\r\n\r\n1".encode())
        assert link.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "rebound.example:8000", 403),
        ("Origin", "http://other.example", 403),
        ("Origin", "null", 403),
        ("Content-Type", "text/plain", 415),
        ("Content-Type", "application/x-www-form-urlencoded", 415),
        ("Accept", "text/html", 406),
    ],
)
def test_a_web_page_cannot_drive_it(client, header, value, status):
    reply = client.post(GRAD, json=listed(PAIRS), headers={header: value})
    assert error_of(reply)[::2] == (status, header)


def test_a_network_address_needs_a_token():
    with started(*SERVE, "--host", "0.0.0.0", HOTLOOP_TOKEN=None) as process:
        assert "HOTLOOP_TOKEN" in finish(process, 1).stderr


def test_a_token_is_required_once_set_and_models_are_counted():
    with serving("--max-models", 1, HOTLOOP_TOKEN="secret") as (_, client):
        assert client.get("/healthz").is_success
        for headers in {}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic secret"}:
            assert client.get("/v1/models", headers=headers).status_code == 401
        client.headers.update({"Authorization": "Bearer secret", "Host": "any.example"})
        assert client.put("/v1/models/a", json=WORDS).status_code == 201
        assert error_of(client.put("/v1/models/b", json=WORDS)) == (422, "limit", "name")


def test_a_long_update_holds_up_only_its_own_model(client):
    slow, other = new_agent(client, "slow"), new_agent(client, "other")
    client.post(f"{other}/update", json={}).raise_for_status()
    with ThreadPoolExecutor(9) as pool:
        # One more than the queue holds, so a refusal shows that the rest are under way.
        runs = [
            pool.submit(client.post, f"{slow}/update", json={"steps": 10_000}) for _ in range(9)
        ]
        refused = next(as_completed(runs)).result()
        assert (error_of(refused)[:2], refused.headers["Retry-After"]) == ((429, "busy"), "1")
        assert client.get("/healthz").is_success
        assert client.post(f"{other}/update", json={}).is_success
        assert not all(run.done() for run in runs)
    assert client.get(slow).json()["updates"] == 80_000


def test_new_batch_sizes_share_a_program(client):
    def programs_after(count):
        ids = np.zeros(count, np.int64)
        post(client, GRAD, PAIRS | {"center_ids": ids, "context_ids": ids, "labels": ids})
        return re.search(r"\nhotloop_programs (\d+)", client.get("/metrics").text)[1]

    assert len({programs_after(count) for count in range(1, 33)}) == 1


def test_it_becomes_ready_and_describes_itself(client):
    for _ in range(3000):
        if client.get("/readyz").is_success:
            break
        time.sleep(0.1)
    info = client.get("/v1/info").json()
    assert info["versions"]["julia"].startswith("1.") and info["limits"]["max_queue"] == 8


def test_schemathesis_finds_no_server_error(client, tmp_path):
    client.put("/v1/models/words", json=WORDS).raise_for_status()
    url = httpx.URL(client.base_url).join("/openapi.json")
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = "--checks", checks, "--phases", "examples,fuzzing", "--max-examples", 5, "--seed", 0
    command = sys.executable, "-m", "schemathesis.cli", "run", url, *options
    with started(*command, "--suppress-health-check", "all", cwd=tmp_path) as process:
        finish(process)


def test_importing_the_command_needs_no_extra():
    code = "import sys, hotloop._cli; assert not {'fastapi', 'pydantic'} & set(sys.modules)"
    with started(sys.executable, "-c", code) as process:
        finish(process)
