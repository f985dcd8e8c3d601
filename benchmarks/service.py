"""What the HTTP service costs. Run `python -m benchmarks.service` on an idle machine.

The client writes prepared bytes to a socket, since an HTTP library's time would hide the server's.
"""

import argparse
import asyncio
import socket
import statistics
import tempfile
import time

import numpy as np
from safetensors.numpy import save

import hotloop
from benchmarks._server import BINARY, serving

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


def updates(client, local, scale):
    path, body = "/v1/models/agent/update", {"steps": 1000}
    accept = {"Accept": BINARY["Content-Type"]}
    calls = (
        lambda: local.update(**body),
        lambda: client.post(path, json=body, headers=accept).raise_for_status(),
    )
    times = [], []
    for _ in range(1 + max(1, 9 // scale)):
        for call, found in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            found.append(time.perf_counter() - start)
    here, there = (statistics.median(found[1:]) for found in times)
    print(f"1,000 updates: {here:.3f} s local, {there:.3f} s served, {there / here - 1:+.1%}")


def memory(client, requests, scale):
    def resident():
        return int(client.get("/metrics").text.split("resident_memory_bytes")[-1]) / 2**20

    sizes = [resident()]
    for _ in range(5):
        for request in requests:
            asyncio.run(crowd(request, 10, 20_000 // scale // len(requests)))
        sizes.append(resident())
    print(f"MiB over {100_000 // scale:,} requests:", ", ".join(f"{x:.1f}" for x in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="too few requests to mean anything")
    scale = 50 if parser.parse_args().smoke else 1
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
        serving(command=("-c", EMPTY_SERVER), ready="/docs") as (_, empty),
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
        updates(client, local, scale)
        memory(client, list(ours.values()), scale)


if __name__ == "__main__":
    main()
