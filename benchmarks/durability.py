"""Kill a loaded server at random moments, and check that it lost and repeated nothing.

Run `python -m benchmarks.durability`. A local twin of each model gets every acknowledged request
once, and all replies and the final weights must equal the twin's bit for bit.

With `--own`, the load is that of examples/served_sac.py: two actor processes and a learner. The
server must end with each acknowledged episode once and in order, and each acknowledged update.
"""

import argparse
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from safetensors.numpy import load

import hotloop
from benchmarks._server import serving

AGENT = {"obs_dim": 3, "action_dim": 1, "hidden": [64], "batch_size": 8, "buffer_size": 100}
AGENT |= {"n_steps": 3}
WORDS = {"vocab": 500, "dim": 128, "optimizer": "adam"}
MOST_REQUESTS_PER_LIFE = 5000


def agent_request(number):
    rng = np.random.default_rng(number)
    if number % 3 == 1:
        return "update", {"steps": int(rng.integers(1, 4))}
    if number % 3 == 2:
        return "act", {"obs": rng.normal(size=3).tolist()}
    # Each request continues the last one's episodes, so it relinks rows that are already stored.
    obs, next_obs = (np.random.default_rng(n).normal(size=(2, 3)) for n in (number, number + 3))
    arrays = {"obs": obs, "next_obs": next_obs, "action": rng.uniform(-1, 1, (2, 1))}
    arrays |= {"reward": rng.normal(size=2), "terminated": rng.random(2) < 0.1}
    return "transitions", {name: x.tolist() for name, x in arrays.items()}


def words_request(number):
    rng = np.random.default_rng(number)
    i, j = rng.integers(WORDS["vocab"], size=(2, 2, 16)).tolist()
    return "train", {"center_ids": i, "context_ids": j, "labels": rng.random((2, 16)).tolist()}


class Load:
    """One model's numbered requests, and its twin."""

    def __init__(self, name, twin, request):
        self.path, self.twin, self.request = f"/v1/models/{name}", twin, request
        self.replies, self.unacknowledged_but_stored = [], 0

    def send(self, client, number):
        route, body = self.request(number)
        key = {"Idempotency-Key": str(number)}
        return client.post(f"{self.path}/{route}", json=body, headers=key).raise_for_status()

    def run(self, client, going, start):
        try:
            if self.replies:
                again = self.send(client, len(self.replies) - 1)
                assert "Idempotency-Replayed" in again.headers, "an acknowledged key was lost"
                assert again.json() == self.replies[-1]
            for sent in range(MOST_REQUESTS_PER_LIFE):
                if sent == 4:
                    start.wait()  # or the quick would starve those that are still compiling
                reply = self.send(client, len(self.replies))
                self.unacknowledged_but_stored += "Idempotency-Replayed" in reply.headers
                self.replies.append(reply.json())
                if sent == 3:
                    going.set()  # every program is compiled
        except httpx.TransportError:
            pass  # the kill
        finally:
            going.set()

    def verify(self, client):
        self.replies.append(self.send(client, len(self.replies)).json())
        twin = self.twin
        for number, reply in enumerate(self.replies):
            route, body = self.request(number)
            result = getattr(twin, "add" if route == "transitions" else route)(**body)
            if route != "update":
                result = {next(iter(reply)): twin.stored if result is None else result}
            result = {name: np.asarray(x).tolist() for name, x in result.items()}
            assert reply == result, f"{self.path}, request {number}"
        state = client.get(f"{self.path}/state", headers={"Accept": "application/x-safetensors"})
        if isinstance(twin, hotloop.SAC):
            np.testing.assert_equal(load(state.content), twin.state_dict())
        else:
            tables = {"center": twin.center, "context": twin.context}
            np.testing.assert_equal(load(state.content), tables)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument(
        "--train-every",
        type=int,
        default=1,
        metavar="N",
        help="wait for training to start before every Nth kill only; it takes Julia some seconds",
    )
    parser.add_argument("--own", action="store_true", help="load a model that --model serves")
    arguments, moments = parser.parse_args(), random.Random(0)
    kills = arguments.kills
    if arguments.own:
        from benchmarks._served_load import kill_under_load  # It needs Gymnasium and the client.

        kill_under_load(kills, moments)
        return
    loads = [
        Load("agent", hotloop.SAC(**AGENT), agent_request),
        Load("words", hotloop.Embedding(**WORDS), words_request),
        Load("buffer", hotloop.SAC(**AGENT), lambda number: agent_request(3 * number)),
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(loads)) as pool:
        for life in range(kills):
            with serving("--state-dir", folder, ready="/healthz") as (process, client):
                if life == 0:
                    for each in loads[::2]:
                        client.put(each.path, json={"kind": "sac", **AGENT}).raise_for_status()
                    words = {"kind": "embedding", **WORDS}
                    client.put(loads[1].path, json=words).raise_for_status()
                events = [threading.Event() for _ in loads]
                start = threading.Event()
                runs = [
                    pool.submit(x.run, client, e, start) for x, e in zip(loads, events, strict=True)
                ]
                for event in events[-1:] if life % arguments.train_every else events:
                    event.wait()
                start.set()
                time.sleep(moments.uniform(0, 0.5))
                assert process.poll() is None, "the server died by itself"
                process.kill()
                for run in runs:
                    run.result()
            print(".", end="", flush=True)
        with serving("--state-dir", folder) as (_, client):
            for each in loads:
                each.verify(client)
    print(
        f"\n{kills} kills, {sum(len(x.replies) for x in loads):,} acknowledged requests, none lost "
        f"or applied twice. {sum(x.unacknowledged_but_stored for x in loads)} had been stored but "
        "not answered, and were replayed."
    )


if __name__ == "__main__":
    main()
