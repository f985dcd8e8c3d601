"""Train SAC on a Gymnasium task with continuous actions."""

import argparse
import importlib.util
import re
import shlex
from pathlib import Path
from typing import Any

from .._errors import HotloopError, SetupError
from .._train.settings import Settings, flag, read_record
from . import _placement

_RUN_OPTIONS: dict[str, tuple[type, str]] = {
    "steps": (int, "environment steps in all, those before a resumption included"),
    "envs": (int, "copies of the task stepped together"),
    "seed": (int, "seed of the agent and the task"),
    "learning_starts": (int, "steps of random actions before the first update"),
    "updates_per_step": (float, "updates for each environment step"),
    "eval_every": (int, "steps between evaluations"),
    "eval_episodes": (int, "episodes in an evaluation"),
    "save_every": (float, "seconds between checkpoints"),
}
_AGENT_OPTIONS: dict[str, dict[str, Any]] = {
    "hidden": {"type": int, "nargs": "+", "help": "widths of the hidden layers"},
    "activation": {"help": "relu, tanh, elu, silu or gelu"},
    "batch_size": {"type": int, "help": "transitions in an update"},
    "buffer_size": {"type": int, "help": "transitions kept"},
    "lr": {"type": float, "help": "learning rate"},
    "gamma": {"type": float, "help": "discount"},
    "tau": {"type": float, "help": "how far an update moves the target critics"},
    "n_steps": {"type": int, "help": "length of n-step returns"},
    "n_critics": {"type": int, "help": "number of critics"},
    "target_critics": {"type": int, "help": "critics drawn for each target (REDQ)"},
    "dropout": {"type": float, "help": "dropout rate in the critics (DroQ)"},
    "layer_norm": {
        "action": "store_true",
        "default": None,
        "help": "normalise the critics' layers",
    },
    "policy_delay": {"type": int, "help": "critic updates for each of the actor's"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    # An option that is not given stays None, so that a resumed run keeps its own.
    parser.add_argument("env_id", metavar="ENV_ID", help="such as Pendulum-v1 or package:Task-v0")
    parser.add_argument("-o", "--output", type=Path, help="the run's folder (default: runs/ENV_ID)")
    parser.add_argument("--resume", action="store_true", help="continue the run in that folder")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress bar")
    for name, (kind, text) in _RUN_OPTIONS.items():
        described = f"{text} (default: {getattr(Settings, name):g})"
        parser.add_argument(flag(name), type=kind, metavar="N", help=described)
    _placement.configure(parser)
    agent = parser.add_argument_group("the agent", "Defaults are those of hotloop.SAC.")
    for name, details in _AGENT_OPTIONS.items():
        agent.add_argument(flag(name), **details)


def run(arguments: argparse.Namespace) -> int:
    for package in ("gymnasium", "matplotlib"):
        if importlib.util.find_spec(package) is None:
            raise SetupError(f"{package} is not installed. Run: pip install {package}")
    folder = arguments.output or Path("runs", re.sub(r"[^\w.-]", "_", arguments.env_id))
    try:
        return _train(arguments, folder)
    except OSError as error:
        raise HotloopError(f"The run in {folder} stopped: {error}") from error


def _train(arguments: argparse.Namespace, folder: Path) -> int:
    from .._train.run import RECORD, Run

    given = {name: value for name, value in vars(arguments).items() if value is not None}
    options = {name: given[name] for name in _RUN_OPTIONS if name in given}
    agent = {name: given[name] for name in _AGENT_OPTIONS if name in given}
    if arguments.resume:
        saved, progress = read_record(folder / RECORD)
        settings = saved.resumed(arguments.env_id, options, agent)
        if progress.steps >= settings.steps:
            print(f"The run in {folder} has done {progress.steps:,} steps. Raise --steps to go on.")
            return 0
    else:
        settings, progress = Settings(arguments.env_id, **options, agent=agent), None

    with Run(folder, settings, progress, _placement.read(arguments)) as training:
        finished = training.train(quiet=arguments.quiet)
    steps, seconds = training.progress.steps, training.progress.seconds
    if not finished:
        command = ["hotloop", "train", settings.env_id, "-o", str(folder), "--resume"]
        print(f"Stopped and saved at step {steps:,}. Continue with: {shlex.join(command)}")
        return 130
    last = training.log.rows[-1]
    print(
        f"Return {last['eval_return']:.1f} ± {last['eval_std']:.1f} after {steps:,} steps in "
        f"{seconds:.1f} s ({steps / seconds:,.0f} steps/s). Saved in {folder}."
    )
    return 0
