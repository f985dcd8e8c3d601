"""The client's own logic, against mock servers."""

import asyncio
import inspect

import httpx
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import hotloop
import hotloop_client as remote
from hotloop_client import Retry, _safetensors

pytestmark = pytest.mark.host_independent

URL = "http://127.0.0.1:1"  # never dialled: every client here has a mock transport
DTYPES = st.sampled_from(["?", "i1", "u2", "i4", "u8", "i8", "f4", "f8", ">f4", ">i8"])


def mocked(*outcomes, kind=remote.Client, url=URL):
    """A client whose attempts meet `outcomes` in turn, and the list of requests that it sends."""
    sent = []

    def answer(request):
        sent.append(request)
        if isinstance(outcome := outcomes[len(sent) - 1], Exception):
            raise outcome
        status, text = (outcome, "") if isinstance(outcome, int) else (200, outcome)
        return httpx.Response(status, text=text)

    options = {"transport": httpx.MockTransport(answer)}
    return kind(url, retry=Retry(3, first_wait=0), httpx_options=options), sent


def finish(result):
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@pytest.mark.parametrize("kind", [remote.Client, remote.AsyncClient])
def test_attempts_share_a_key_and_calls_do_not(kind):
    client, sent = mocked(httpx.ReadTimeout(""), 429, 204, 204, kind=kind)
    finish(client.delete("a"))
    finish(client.delete("a"))
    keys = [request.headers["Idempotency-Key"] for request in sent]
    assert keys[0] == keys[1] == keys[2] != keys[3]


@pytest.mark.parametrize("kind", [remote.Client, remote.AsyncClient])
@pytest.mark.parametrize(
    ("outcome", "error", "attempts"),
    [
        (503, remote.UnavailableError, 3),
        (httpx.ConnectError("refused"), remote.TransportError, 3),
        (507, remote.StorageError, 1),
        (401, remote.AuthenticationError, 1),
        (413, remote.LimitError, 1),
        (404, remote.ProtocolError, 1),
        (500, remote.ProtocolError, 3),
        (302, remote.ProtocolError, 1),
        ("<html>", remote.ProtocolError, 1),
        ("[1]", remote.ProtocolError, 1),
    ],
)
def test_only_passing_faults_are_retried(kind, outcome, error, attempts):
    client, sent = mocked(*[outcome] * 3, kind=kind)
    with pytest.raises(error):
        finish(client.models())
    assert len(sent) == attempts


def test_a_fault_in_hotloop_itself_is_not_retried():
    body = {"error": {"code": "internal", "field": None, "message": "See the log."}}
    options = {"transport": httpx.MockTransport(lambda _: next(replies))}
    replies = iter([httpx.Response(500, json=body), httpx.Response(204)])
    with pytest.raises(remote.HotloopError, match="See the log"):
        remote.Client(URL, httpx_options=options).delete("a")


def test_waits_double_up_to_the_cap_and_obey_retry_after():
    retry = Retry(first_wait=1, max_wait=10)
    for failures, most in [(1, 1), (2, 2), (4, 8), (5, 10), (5000, 10)]:
        assert most / 2 <= retry.wait(failures) <= most
    assert (retry.wait(1, "7"), retry.wait(1, "3600")) == (7, 10)
    assert retry.wait(1, "Fri, 31 Dec 1999 23:59:59 GMT") <= 1


def test_a_prefix_in_the_url_is_kept():
    client, sent = mocked(204, url=f"{URL}/behind/proxy/")
    client.delete("007")
    assert sent[0].url.path == "/behind/proxy/v1/models/007"


@pytest.mark.parametrize("name", ["", ".", "..", "a/state", "a?b", "a#b", "%61", "a\n", "é", 7])
def test_a_name_that_could_reach_another_route_is_never_sent(name):
    client, sent = mocked()
    with pytest.raises((remote.InputError, remote.InputTypeError), match="name is"):
        client.delete(name)
    assert not sent


@pytest.mark.parametrize("bad", ["text", [[1], [1, 2]], [1j], [None], np.ma.masked_array([1])])
def test_what_is_no_array_is_named(bad):
    with pytest.raises((remote.InputError, remote.InputTypeError), match="labels"):
        mocked()[0].embedding_grad([[0.0]], [[0.0]], [0], [0], bad)


@pytest.mark.parametrize("bad", [{"url": "localhost:80"}, {"timeout": 0}, {"token": "a\nb"}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(remote.InputError, match=next(iter(bad))):
        remote.Client(**{"url": URL} | bad)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(arrays(DTYPES, array_shapes(min_dims=0, min_side=0, max_side=3)), max_size=4))
def test_the_codec_agrees_with_the_safetensors_library(values):
    named = {str(i): x.T for i, x in enumerate(values)}
    plain = {key: x.astype(x.dtype.newbyteorder("<"), order="C") for key, x in named.items()}
    theirs = safetensors.numpy.load(_safetensors.encode(named, {"steps": "1"}))
    ours = _safetensors.decode(safetensors.numpy.save(plain))
    for key, array in plain.items():
        np.testing.assert_array_equal(theirs[key], array, strict=True)
        np.testing.assert_array_equal(ours[key], array, strict=True)


def test_a_cut_reply_is_an_error():
    body = safetensors.numpy.save({"a": np.ones(3)})
    for length in range(len(body)):
        with pytest.raises(ValueError):
            _safetensors.decode(body[:length])


def parameters(owner, name):
    member = inspect.getattr_static(owner, name)
    if not inspect.isfunction(member):
        return type(member)
    return [(x.name, x.kind, x.default) for x in inspect.signature(member).parameters.values()]


@pytest.mark.parametrize("name", ["Client", "SAC", "Embedding"])
def test_the_async_classes_mirror_the_sync_ones(name):
    def public(owner):
        names = [x for x in dir(owner) if not x.startswith("_")]
        return {x.replace("aclose", "close"): parameters(owner, x) for x in names}

    assert public(getattr(remote, f"Async{name}")) == public(getattr(remote, name))


@pytest.mark.parametrize("name", ["SAC", "Embedding"])
def test_a_remote_model_has_the_local_ones_members(name):
    local, ours = getattr(hotloop, name), getattr(remote, name)
    missing = {x for x in dir(local) if not x.startswith("_")} - set(dir(ours))
    assert missing <= {"save", "load", "to_torch", "export", "profile", "backend", "device"}
    for method in {"add", "act", "update", "load_state_dict", "train"} & set(dir(local)):
        assert parameters(ours, method) == parameters(local, method)
