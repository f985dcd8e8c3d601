"""`hotloop train`, through its command line."""

import csv
import json
import signal

import gymnasium
import numpy as np
import pytest
from filelock import FileLock
from gymnasium.spaces import Box, Dict, Discrete

import hotloop
from hotloop._cli import main

pytestmark = pytest.mark.host_independent

SMALL = ["--hidden", "16", "--batch-size", "32", "--buffer-size", "2000", "--eval-every", "100"]


class Aim(gymnasium.Env):
    """Five steps, each paying minus the squared distance of the action from 13."""

    observation_space = Dict({"time": Discrete(6), "noise": Box(-1, 1, (2, 2))})
    action_space = Box(10, 14, (1,))
    steps, events = 0, None

    def _observe(self):
        return {"time": self.time, "noise": np.float32(self.np_random.uniform(-1, 1, (2, 2)))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        reward = -float((action[0] - 13) ** 2)
        if self.events and self.steps in self.events:
            reward = self.events[self.steps]() or reward
        return self._observe(), reward, self.time == 5, False, {}


gymnasium.register("Aim-v0", Aim)


@pytest.fixture
def train(tmp_path):
    def run(*options, env_id="Aim-v0", folder="run"):
        return main(["train", env_id, "-o", str(tmp_path / folder), *SMALL, *options])

    return run


def logged(folder, name):
    with (folder / "log.csv").open() as file:
        return [float(row[name] or "nan") for row in csv.DictReader(file)]


def progress(folder):
    return json.loads((folder / "run.json").read_text())["progress"]


def test_a_run_learns_and_leaves_an_agent_a_log_and_a_curve(train, tmp_path, capsys):
    assert train("--steps", "1250", "--lr", "0.01", "--gamma", "0") == 0

    folder = tmp_path / "run"
    assert logged(folder, "steps") == [*range(100, 1300, 100), 1250]
    assert logged(folder, "updates")[-1] == 1150
    assert logged(folder, "episodes")[-1] == 250
    assert logged(folder, "eval_return")[-1] > -0.5  # the middle of the range earns -5
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    obs = np.float32([0, 0, 0, 0, 1, 0, 0, 0, 0, 0])
    action = hotloop.SAC.load(folder / "agent.safetensors").act(obs, deterministic=True)
    assert action == pytest.approx([0.5], abs=0.2)
    bar = capsys.readouterr().err
    assert "step/s" in bar
    assert "return" in bar


def test_the_same_seed_gives_the_same_run(train, tmp_path):
    for folder, seed in [("a", "1"), ("b", "1"), ("c", "2")]:
        train("--steps", "150", "--seed", seed, folder=folder)
    a, b, c = (logged(tmp_path / folder, "eval_return") for folder in "abc")
    assert a == b != c


def test_updates_follow_steps_across_environments(train, tmp_path):
    train("--steps", "300", "--envs", "4", "--updates-per-step", "0.25")
    assert logged(tmp_path / "run", "updates") == [0, 25, 50]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_resumes(train, tmp_path, monkeypatch, capsys, number):
    folder, handler = tmp_path / "run", signal.getsignal(number)
    monkeypatch.setattr(Aim, "events", {152: lambda: signal.raise_signal(number)})
    assert train("--steps", "300") == 130
    assert "--resume" in capsys.readouterr().out
    assert progress(folder)["steps"] == 152
    assert signal.getsignal(number) == handler

    assert main(["train", "Aim-v0", "-o", str(folder), "--resume"]) == 0
    assert logged(folder, "steps") == [100, 200, 300]
    assert logged(folder, "updates") == [0, 100, 200]


def test_resuming_drops_rows_that_no_checkpoint_covers(train, tmp_path):
    train("--steps", "100")
    with (tmp_path / "run" / "log.csv").open("a") as file:
        file.write("150,1,1,1,1,1,1,1,1,1\n1")
    assert train("--steps", "200", "--resume") == 0
    assert logged(tmp_path / "run", "steps") == [100, 200]


def test_a_nan_reward_stops_the_run_with_a_checkpoint(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Aim, "events", {120: lambda: float("nan")})
    assert train("--steps", "300", "-q") == 1
    assert "reward" in capsys.readouterr().err
    assert progress(tmp_path / "run")["steps"] == 119


def test_tensorboard_gets_the_evaluations(train, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("--steps", "200")
    events = reader.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    values = [event.value for event in events.Scalars("eval_return")]
    assert values == pytest.approx(logged(tmp_path / "run", "eval_return"))


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("Pendulm-v1", [], "Pendulum"),
        ("no_such_package:Task-v0", [], "not installed"),
        ("CartPole-v1", [], "CartPole-v1 has the action space Discrete(2)"),
        ("Aim-v0", ["--steps", "0"], "--steps is 0"),
        ("Aim-v0", ["--updates-per-step", "nan"], "--updates-per-step is nan"),
        ("Aim-v0", ["--activation", "sine"], "sine"),
        ("Aim-v0", ["--resume"], "no run to resume"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(
    train, tmp_path, capsys, env_id, options, message
):
    assert train(*options, env_id=env_id) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_existing_run_is_protected(train, tmp_path, capsys):
    folder = tmp_path / "run"
    train("--steps", "100")
    before = (folder / "agent.safetensors").read_bytes()

    def refusal(*options, **keywords):
        assert train("--steps", "200", *options, **keywords) == 1
        return capsys.readouterr().err

    assert "already holds a run" in refusal()
    assert "--gamma is 0.5" in refusal("--resume", "--gamma", "0.5")
    assert "not of Pendulum-v1" in refusal("--resume", env_id="Pendulum-v1")
    with FileLock(folder / ".lock"):
        assert "Another run" in refusal("--resume")
    (folder / "run.json").write_text('{"format": 1')
    assert "not the record of a run" in refusal("--resume")
    assert (folder / "agent.safetensors").read_bytes() == before
