"""Careless clients can't push a server past a cap on its memory.

The cap is the kernel's limit on a process's data, set `ROOM` above what the warmed-up server uses.
An allocation past it fails, which would show as another error or a lost connection.
"""

import contextlib
import re
import resource
import select
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.processes import HANG_SECONDS
from support.server import BINARY, error_of, eventually, serving
from support.service_data import (
    GRAD,
    JSON,
    WORDS,
)
from support.service_promises import head, sent, status_of

pytestmark = pytest.mark.host_independent


ROOM, WIDE = 300 * 2**20, "/v1/models/wide"


@pytest.fixture(scope="module")
def capped():
    options = "--max-buffered-bytes", 100 * 2**20, "--max-connections", 50
    with serving(*options, "--max-silence-seconds", HANG_SECONDS) as (process, client):
        client.put(WIDE, json=WORDS | {"vocab": 30_000, "dim": 128}).raise_for_status()  # 29 MiB
        eventually(lambda: client.get("/readyz").is_success)
        status = Path(f"/proc/{process.pid}/status").read_text()
        cap = 1024 * int(re.search(r"VmData:\s+(\d+)", status)[1]) + ROOM
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield client


@pytest.mark.parametrize(
    ("item", "count", "code"),
    [
        ("0", 20_000, "invalid"),
        ("[]", 2_700_000, "limit"),
        ("{}", 2_700_000, "limit"),
        ('"ab"', 1_600_000, "limit"),
        ("[0]", 2_000_000, "invalid"),
    ],
)
def test_json_that_would_swell_is_refused(capped, item, count, code):
    body = '{"labels": ["' + "x" * 20_000 + '"' + f",{item}" * count + "]}"
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda _: capped.post(GRAD, content=body, headers=JSON), range(3))
    assert {error_of(reply)[:2] for reply in replies} == {(422, code)}


def test_stalled_downloads_fill_only_their_budget(capped):
    request, statuses = head(capped, f"GET {WIDE}/state", f"Accept: {BINARY}", ""), []
    with contextlib.ExitStack() as links:
        for _ in range(30):
            statuses.append(status_of(links.enter_context(sent(capped, request))))
        refused = capped.get(f"{WIDE}/state", headers={"Accept": BINARY})
    assert statuses == [200] * 3 + [429] * 27
    assert "max_buffered_bytes" in refused.text
    eventually(lambda: "\nhotloop_buffered_bytes 0\n" in capped.get("/metrics").text)


def test_a_header_that_never_ends_is_cut_off(capped):
    with sent(capped, b"GET /healthz HTTP/1.1\r\nX-Long: ") as link, pytest.raises(ConnectionError):
        for _ in range(ROOM // 2**20 // 3):
            link.sendall(b"x" * 2**20)
    assert capped.get("/healthz").is_success


def test_half_sent_headers_give_way_to_new_connections(capped):
    half = head(capped, "GET /healthz", "X-Long: " + "x" * 60_000)
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(sent(capped, half)) for _ in range(200)]
        with sent(capped, head(capped, "GET /healthz", "")) as link:
            assert status_of(link) == 200
        assert len(select.select(links, [], [], 0)[0]) >= 150  # These have been closed.
