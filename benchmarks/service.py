"""What the HTTP service costs. Run `python -m benchmarks.service` on an idle machine.

The client writes prepared bytes to a socket, since an HTTP library's time would hide the server's.
`python -m benchmarks.service own` measures only a model that `--model` serves.
"""

import argparse
import asyncio
import socket
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save

import hotloop
from benchmarks._server import BINARY, serving
from hotloop._service.code import Code, call_factory

EXAMPLES = Path(__file__).parents[1] / "examples"
AGENT = {"obs_dim": 3, "action_dim": 1, "hidden": [64, 64], "buffer_size": 10_000}
EMPTY_SERVER = """
import socket, sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.post("/empty")
async def empty(): return {}
listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
listener.bind(("127.0.0.1", 0))
listener.listen()
print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
config = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False)
uvicorn.Server(config).run([listener])
"""


def prepared(client, path, arrays=None):
    body = save(arrays) if arrays else b""
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
    head += f"Content-Type: {BINARY['Content-Type']}\r\n\r\n"
    return ("127.0.0.1", client.base_url.port), head.encode() + body


def body_length(head):
    assert head.startswith(b"HTTP/1.1 200"), head
    return int(head.partition(b"content-length: ")[2].partition(b"\r")[0])


def round_trips(request, count):
    address, data = request
    times = []
    with socket.create_connection(address) as link, link.makefile("rb") as replies:
        for _ in range(count):
            start, head = time.perf_counter(), b""
            link.sendall(data)
            while (line := replies.readline()).strip():
                head += line
            replies.read(body_length(head))
            times.append(time.perf_counter() - start)
    return times


async def crowd(request, clients, count):
    address, data = request
    times = []

    async def client():
        reader, writer = await asyncio.open_connection(*address)
        for _ in range(count // clients):
            start = time.perf_counter()
            writer.write(data)
            await reader.readexactly(body_length(await reader.readuntil(b"\r\n\r\n")))
            times.append(time.perf_counter() - start)
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return len(times) / (time.perf_counter() - start), np.percentile(times, 99)


def latency(requests, scale):
    times = {name: [] for name in requests}
    for _ in range(10):  # in turns, so that drift in the machine's speed falls on all alike
        for name, request in requests.items():
            times[name] += round_trips(request, 10 + 300 // scale)[10:]
    empty = statistics.median(times["empty FastAPI route"])
    for name, values in times.items():
        median = statistics.median(values)
        print(f"round trip, {name}: {median * 1e6:.0f} µs, {median / empty:.2f} × empty")


def updates(client, path, local, scale):
    """Compare 1,000 steps of `local` with a request for as many. The first of each compiles."""
    body, accept = {"steps": 1000}, {"Accept": BINARY["Content-Type"]}
    calls = (
        lambda: local(**body),
        lambda: client.post(path, json=body, headers=accept).raise_for_status(),
    )
    times = [], []
    for _ in range(1 + max(1, 9 // scale)):
        for call, found in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            found.append(time.perf_counter() - start)
    here, there = (statistics.median(found[1:]) for found in times)
    print(
        f"1,000 steps of {path}: {here:.3f} s local, {there:.3f} s served, {there / here - 1:+.1%}"
    )


def memory(client, requests, scale):
    def resident():
        return int(client.get("/metrics").text.split("resident_memory_bytes")[-1]) / 2**20

    sizes = [resident()]
    for _ in range(5):
        for request in requests:
            asyncio.run(crowd(request, 10, 20_000 // scale // len(requests)))
        sizes.append(resident())
    print(f"MiB over {100_000 // scale:,} requests:", ", ".join(f"{x:.1f}" for x in sizes))


def own(empty, scale):
    """A run should be within 10% of the local call, and a small call within twice `empty`."""
    import torch

    local = call_factory("agent", Code("served_agent", "make", EXAMPLES))
    obs, task = np.random.default_rng(0).random((1000, 3), np.float32), np.arange(1000) % 2
    batch = {"obs": obs, "action": obs[:, :1].copy(), "reward": obs[:, 0].copy()}
    batch |= {"next_obs": obs, "task": task}
    local.add(*map(torch.from_numpy, batch.values()))
    options = "--model", "agent=served_agent:make", "--app-dir", EXAMPLES
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("--state-dir", folder, *options) as (_, client),
    ):
        path, one = "/v1/models/agent", {"obs": obs[:1], "task": task[:1]}
        client.post(f"{path}/call/add", content=save(batch), headers=BINARY).raise_for_status()
        mean = one | {"explore": np.array(False)}
        requests = {
            "empty FastAPI route": prepared(empty, "/empty"),
            "/call/act, which changes nothing": prepared(client, f"{path}/call/act", mean),
            "/call/act, which journals a draw": prepared(client, f"{path}/call/act", one),
        }
        latency(requests, scale)
        updates(client, f"{path}/run/train", local.train.run, scale)


def built_in(empty, scale):
    rng = np.random.default_rng(0)
    obs, table = rng.random((1000, 3), np.float32), rng.random((64, 16), np.float32)
    batch = {"obs": obs, "next_obs": obs, "action": obs[:, :1].copy(), "reward": obs[:, 0].copy()}
    batch["terminated"] = np.zeros(1000, bool)
    pairs = {"center": table, "context": table, "labels": np.ones(32, np.float32)}
    pairs |= {name: rng.integers(64, size=32) for name in ("center_ids", "context_ids")}
    local = hotloop.SAC(**AGENT)
    local.add(**batch)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("--state-dir", folder) as (_, client),
    ):
        client.put("/v1/models/agent", json={"kind": "sac", **AGENT}).raise_for_status()
        path = "/v1/models/agent/transitions"
        client.post(path, content=save(batch), headers=BINARY).raise_for_status()
        ours = {
            "/act": prepared(client, "/v1/models/agent/act", {"obs": obs[0]}),
            "/v1/embedding/grad": prepared(client, "/v1/embedding/grad", pairs),
        }
        requests = {"empty FastAPI route": prepared(empty, "/empty"), **ours}
        latency(requests, scale)
        for name, request in requests.items():
            rate, p99 = asyncio.run(crowd(request, 64, 12_800 // scale))
            print(f"64 clients, {name}: {rate:,.0f} requests/s, p99 {p99 * 1e3:.1f} ms")
        updates(client, "/v1/models/agent/update", local.update, scale)
        memory(client, list(ours.values()), scale)


def main():
    parts = {"built-in": built_in, "own": own}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="both by default")
    parser.add_argument("--smoke", action="store_true", help="too few requests to mean anything")
    arguments = parser.parse_args()
    with serving(command=("-c", EMPTY_SERVER), ready="/docs") as (_, empty):
        for name in [arguments.part] if arguments.part else parts:
            parts[name](empty, 50 if arguments.smoke else 1)


if __name__ == "__main__":
    main()
