"""Behaviour that `hotloop serve` and the Ray application must share. Both suites run it."""

import contextlib
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import sac_data
from support.processes import HANG_SECONDS
from support.server import BINARY, error_of, eventually
from support.service_data import AGENT, GRAD, JSON, WORDS, keyed, new_agent

ENDLESS = {"steps": 10**6}
LIMITS = {"max_body_bytes": 2**20, "max_json_bytes": 2**18, "max_steps": 10**6}
LIMITS |= {"max_buffered_bytes": 40 * 2**20, "max_silence_seconds": 2, "max_shutdown_seconds": 1}


def head(http, request, *lines):
    """A request's line and headers, without the blank line that ends them."""
    token = http.headers.get("Authorization", "none")
    lines = f"{request} HTTP/1.1", "Host: localhost", f"Authorization: {token}", *lines
    return "".join(f"{line}\r\n" for line in lines).encode()


@contextlib.contextmanager
def sent(http, data):
    """A connection that has sent `data`, and reads only what the test reads."""
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        link.settimeout(HANG_SECONDS)
        link.connect(("127.0.0.1", http.base_url.port))
        link.sendall(data)
        yield link


def status_of(link):
    return int(link.recv(12, socket.MSG_WAITALL)[9:])


def bytes_until_closed(link):
    count = 0
    with contextlib.suppress(ConnectionResetError):
        while piece := link.recv(2**16):
            count += len(piece)
    return count


def progress(http, path):
    """Wait until a model's update has finished some steps, and return its report."""

    def begun():
        running = http.get(path).json()["running"]
        return running and running["finished_steps"] and running

    return eventually(begun)


class SharedPromises:
    """Tests that take an `http` fixture: a client of a server that was started with `LIMITS`."""

    def test_head_answers_like_get_without_a_body(self, http):
        for path in "/healthz", "/v1/models", "/v1/models/nobody":
            whole, bare = http.get(path), http.head(path)
            assert (bare.status_code, bare.content) == (whole.status_code, b"")
            assert bare.headers["Content-Length"] == str(len(whole.content))

    @pytest.mark.parametrize("unfinished", ["headers", "body"])
    def test_a_request_that_stops_arriving_times_out(self, http, unfinished):
        http.get("/healthz")  # Ray's proxy learns the limits from a reply.
        data = head(http, f"POST {GRAD}", f"Content-Type: {BINARY}", "Content-Length: 9")
        with sent(http, data + (b"\r\n1" if unfinished == "body" else b"")) as link:
            assert status_of(link) == 408

    def test_oversized_headers_are_refused(self, http):
        with sent(http, head(http, "GET /healthz", *[f"X-{i}: 1" for i in range(200)])) as link:
            assert status_of(link) == 431

    def test_stalled_downloads_count_against_the_budget_until_they_are_dropped(self, http):
        path, size = "/v1/models/wide", 2 * 30_000 * 128 * 4  # One fits the budget, and two don't.
        http.put(path, json=WORDS | {"vocab": 30_000, "dim": 128}).raise_for_status()

        def download():
            return http.get(f"{path}/state", headers={"Accept": BINARY})

        request = head(http, f"GET {path}/state", f"Accept: {BINARY}") + b"\r\n"
        with sent(http, request) as stalled:
            assert status_of(stalled) == 200
            received = 0
            with sent(http, request) as second:
                # Read slowly meanwhile, or on a busy machine the first would be dropped too soon.
                while not select.select([second], [], [], 0.05)[0]:
                    received += len(stalled.recv(2**15, socket.MSG_WAITALL))
                assert status_of(second) == 429
            assert http.get(path).is_success
            assert len(eventually(lambda: (x := download()).is_success and x.content)) > size
            assert received + bytes_until_closed(stalled) < size
        http.delete(path).raise_for_status()

    def test_text_among_numbers_is_refused_before_numpy_pads_it(self, http):
        path = new_agent(http, "padded")
        reply = http.post(
            f"{path}/act", json={"obs": ["x" * 10**5] + [0] * 50_000}
        )  # 20 GB, padded
        assert error_of(reply) == (422, "invalid", "obs")
        assert "it holds text" in reply.json()["error"]["message"]
        http.delete(path).raise_for_status()

    @pytest.mark.parametrize(
        ("model", "media_type"),
        [
            (WORDS | {"vocab": 3000, "dim": 64}, BINARY),
            (WORDS | {"vocab": 2**15, "dim": 1}, JSON["Content-Type"]),  # the wordiest that is sent
            (AGENT | {"hidden": [256, 256]}, BINARY),
        ],
    )
    def test_a_state_over_the_body_limit_can_be_uploaded_again(self, http, model, media_type):
        headers = {"Accept": media_type, "Content-Type": media_type}
        source, copy = "/v1/models/source", "/v1/models/copy"
        http.put(source, json=model | {"seed": 1}).raise_for_status()
        http.put(copy, json=model | {"seed": 2}).raise_for_status()
        state = http.get(f"{source}/state", headers=headers).content
        assert len(state) > LIMITS["max_body_bytes" if media_type == BINARY else "max_json_bytes"]
        assert http.get(f"{copy}/state", headers=headers).content != state
        for body in state, iter([state]):  # with a length, and chunked
            assert http.put(f"{copy}/state", content=body, headers=headers).status_code == 204
        assert http.get(f"{copy}/state", headers=headers).content == state
        larger = http.put(f"{copy}/state", content=state * 4, headers=headers)
        assert error_of(larger) == (413, "too_large", "body")
        for path in source, copy:
            http.delete(path).raise_for_status()

    def test_a_stopped_update_keeps_exactly_its_finished_steps(self, http):
        path, local = new_agent(http, "stopped"), sac_data.filled_agent()
        with ThreadPoolExecutor(1) as pool:
            update = pool.submit(http.post, f"{path}/update", json=ENDLESS, headers=keyed("k"))
            seen = progress(http, path)
            after = http.post(f"{path}/stop").json()
        assert (seen["operation"], seen["steps"]) == ("update", 10**6)
        assert error_of(update.result())[:2] == (409, "stopped")
        done = update.result().json()["error"]["finished_steps"]
        assert seen["finished_steps"] <= done == after["updates"] < 10**6
        local.update(done)
        np.testing.assert_equal(http.get(f"{path}/state").json(), local.state_dict())
        again = http.post(f"{path}/update", json=ENDLESS, headers=keyed("k"))
        assert again.content == update.result().content
        assert http.post(f"{path}/update", json={}).is_success
        http.delete(path).raise_for_status()

    def test_delete_ends_an_update_whose_client_has_left(self, http):
        path, body = new_agent(http, "abandoned"), b'{"steps": 1000000}'
        lines = "Content-Type: application/json", f"Content-Length: {len(body)}"
        with sent(http, head(http, f"POST {path}/update", *lines) + b"\r\n" + body):
            progress(http, path)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(http.post, f"{path}/update", json=ENDLESS)
            assert progress(http, path)["finished_steps"] < 10**6
            assert http.delete(path).status_code == 204
        # It was stopped in the queue, unless it arrived after the DELETE.
        assert error_of(waiting.result())[1] in ("stopped", "not_found")
        assert http.get(path).status_code == 404
