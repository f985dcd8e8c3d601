"""Which failures are tried again, and that a repeated request is applied once."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import hotloop
import hotloop_client as remote
from client.helpers import (
    AGENT,
    STEP,
    URL,
    assert_same,
    mocked,
    use_agent,
)
from hotloop_client import Client, Retry
from support.remote import TOKEN, free_port, serving

pytestmark = pytest.mark.host_independent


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
