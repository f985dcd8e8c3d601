"""`durability --own`: the actors and the learner of examples/served_sac.py, under kills."""

import multiprocessing
import socket
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from examples.served_sac import GRAVITIES, MODEL, PATIENT, learn, posted_episodes
from safetensors.numpy import load_file

from benchmarks._server import serving
from hotloop_client import Client


def act_until(url, task, over):
    """Return the rewards that were acknowledged by the time that the file `over` exists."""
    rewards = []
    for episode in posted_episodes(url, task):
        rewards.append(episode)
        if over.exists():
            return np.concatenate(rewards)
    raise AssertionError("the episodes ended")


def learn_until(url, is_over):
    with Client(url, retry=PATIENT) as client:
        return learn(client.model("agent"), is_over)


def wait_for_changes(client, count, work):
    """Wait until the model has stored `count` more changes, so that the load is under way."""
    seen = set()
    while len(seen) <= count:
        assert not any(x.done() for x in work), [x.exception() for x in work if x.done()]
        seen.add(client.get("/v1/models/agent").json()["steps"])
        time.sleep(0.05)


def kill_under_load(kills, moments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, spawning = f"http://127.0.0.1:{port}", multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(len(GRAVITIES), spawning) as processes,
        ThreadPoolExecutor(1) as threads,
    ):
        over, file = Path(folder, "over"), Path(folder, "agent.safetensors")
        options = "--port", port, "--state-dir", Path(folder, "state"), "--model", MODEL
        actors = [processes.submit(act_until, url, task, over) for task in range(len(GRAVITIES))]
        learner = threads.submit(learn_until, url, lambda: all(x.done() for x in actors))
        for _ in range(kills):
            with serving(*options, ready="/healthz") as (process, client):
                wait_for_changes(client, moments.randint(1, 4), [*actors, learner])
                time.sleep(moments.uniform(0, 0.3))
                assert process.poll() is None, "the server died by itself"
            print(".", end="", flush=True)
        over.touch()
        with serving(*options), Client(url) as client:
            posted, steps = [x.result() for x in actors], learner.result()
            counts = (agent := client.model("agent")).counts()
            agent.save(file)
        state = load_file(file)

    total = sum(map(len, posted))
    assert counts == {"transitions": total, "updates": 2 * steps}, (counts, total, steps)
    adam_steps = [state[f"{name}_optimizer.state.0.step"] for name in ("critic", "actor")]
    assert adam_steps == [2 * steps, steps], adam_steps
    rewards, tasks = state["replay.columns.2"][:, 0], state["replay.columns.4"]
    # The buffer is a ring, so a long run has only the latest transitions.
    rewards, tasks = (np.roll(x, -total)[-total:] for x in (rewards, tasks))
    for task, expected in enumerate(posted):
        held = rewards[tasks == task]
        np.testing.assert_array_equal(held, expected[-len(held) :])
    print(
        f"\n{kills} kills, {total:,} acknowledged transitions and {2 * steps:,} acknowledged "
        "updates, none lost or applied twice."
    )
