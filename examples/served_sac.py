"""Two actor processes play Pendulum and post transitions, which a served SAC variant trains on.

The model is served_agent.py. This side needs only hotloop-client and Gymnasium.

    python examples/served_sac.py                               # starts a server of its own
    python examples/served_sac.py --url http://127.0.0.1:8000   # or uses one that is running
"""

import argparse
import contextlib
import itertools
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np

from hotloop_client import Client, Model, Retry

GRAVITIES = (10.0, 7.0)  # of each task; the first is the usual Pendulum's
MODEL = f"agent={Path(__file__).with_name('served_agent.py')}:make"
# A request is applied once however often it is sent, so a restart of the server only delays it.
PATIENT = Retry(attempts=1000, max_wait=0.5)


def episode(agent: Model, task: int, seed: int, explore: bool) -> list[np.ndarray]:
    """Play once, and return the observations, actions, rewards and next observations."""
    env, steps, is_over = gymnasium.make("Pendulum-v1", g=GRAVITIES[task]), [], False
    obs, _ = env.reset(seed=seed)
    while not is_over:
        (action,) = agent.act(obs[None], [task], explore)
        next_obs, reward, _, is_over, _ = env.step(2 * action)
        steps.append((obs, action, reward, next_obs))
        obs = next_obs
    return [np.array(column, np.float32) for column in zip(*steps, strict=True)]


def posted_episodes(url: str, task: int) -> Iterator[np.ndarray]:
    """Play and post episodes for ever, and yield the rewards of each once the server has it."""
    with Client(url, retry=PATIENT) as client:
        agent = client.model("agent")
        for seed in itertools.count(1000 * (task + 1)):
            obs, action, reward, next_obs = episode(agent, task, seed, explore=True)
            agent.add(obs, action, reward, next_obs, np.full(len(obs), task))
            yield reward


def actor(url: str, task: int, episodes: int) -> None:
    for number, rewards in enumerate(itertools.islice(posted_episodes(url, task), episodes), 1):
        if number % 5 == 0:
            print(f"actor {task}, episode {number}: return {rewards.sum():.0f}", flush=True)


def learn(agent: Model, is_over: Callable[[], bool]) -> int:
    """Take a step of two updates for each transition that arrives. Return the number of steps."""
    steps = 0
    while True:
        was_over, counts = is_over(), agent.counts()
        if (due := int(counts["transitions"] - counts["updates"] // 2)) > 0:
            steps += len(agent.train.run(steps=min(due, 200)))
        elif was_over:
            return steps
        else:
            time.sleep(0.02)


@contextlib.contextmanager
def own_server() -> Iterator[str]:
    """Start `hotloop serve` on a free port, and give its address."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hotloop", "serve", "--port", "0", "--model", MODEL]
        command += ["--state-dir", folder]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                while not (line := server.stderr.readline()).startswith("Serving on "):
                    print(line or sys.exit("The server did not start."), end="", file=sys.stderr)
                yield line.split()[-1]
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", help="a server that serves served_agent.py as `agent`")
    parser.add_argument("--episodes", type=int, default=30, help="for each actor")
    parser.add_argument("--trials", type=int, default=10, help="episodes to measure the result")
    options = parser.parse_args()

    with (
        contextlib.nullcontext(options.url) if options.url else own_server() as url,
        Client(url, retry=PATIENT) as client,
        ProcessPoolExecutor(len(GRAVITIES), multiprocessing.get_context("spawn")) as pool,
    ):
        agent = client.model("agent")
        actors = [pool.submit(actor, url, task, options.episodes) for task in range(len(GRAVITIES))]
        learn(agent, lambda: all(x.done() for x in actors))
        for each in actors:
            each.result()
        print("{transitions} transitions, {updates} updates".format(**agent.counts()))
        print("task embeddings:", agent.rows([0, 1]).astype(float).round(2).tolist())
        returns = [
            episode(agent, 0, seed, explore=False)[2].sum() for seed in range(options.trials)
        ]
        print(f"mean return on Pendulum: {np.mean(returns):.0f}")


if __name__ == "__main__":
    main()
