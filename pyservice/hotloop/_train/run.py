"""The training loop, with its checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from hotloop import SAC
from hotloop._backend import ANYWHERE, Placement
from hotloop._collector import Collector
from hotloop._errors import DivergenceError, InputError
from hotloop._interrupts import handling
from hotloop._train.log import Log
from hotloop._train.settings import Progress, Settings, write_record
from hotloop._train.tasks import evaluate, make_env, make_envs

AGENT, RECORD, CURVE = "agent.safetensors", "run.json", "curve.png"

_RECENT_EPISODES = 10
# Few enough for Ctrl-C to be noticed soon, and enough to hide the cost of a call.
_UPDATES_PER_CALL = 64
_METRICS = ("critic_loss", "actor_loss", "alpha")


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a flag, so that the loop stops between two steps."""
    stop = threading.Event()

    def request(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    with handling({signal.SIGINT: request, signal.SIGTERM: request}):
        yield stop


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Create the run's folder and lock it, so that two runs never write to the same one."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Choose a folder with -o.") from None
    with held:
        yield


class Run(contextlib.ExitStack):
    """A training run that is saved in `folder`: new if `progress` is `None`, and else resumed.

    Use it in a `with` block, which closes its environments and its log, and unlocks the folder.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        progress: Progress | None,
        placement: Placement = ANYWHERE,
    ) -> None:
        super().__init__()
        self.folder, self.settings, self.progress = folder, settings, progress or Progress()
        with contextlib.ExitStack() as stack:
            self._env = stack.enter_context(make_env(settings.env_id))
            if progress is None and (folder / RECORD).exists():
                raise InputError(
                    f"{folder} already holds a run. Continue it with --resume, or choose another "
                    "folder with -o."
                )
            where = placement._asdict()
            self.agent = SAC.load(folder / AGENT, **where) if progress else self._new_agent(where)
            stack.enter_context(_locked(folder))
            envs = stack.enter_context(
                contextlib.closing(make_envs(settings.env_id, settings.envs))
            )
            # The offsets keep these seeds apart from evaluation's, and from those used before
            # a resumption.
            seed = settings.seed + 2**32 + self.progress.steps
            self._collector = Collector(self.agent, envs, seed=seed)
            self.log = stack.enter_context(contextlib.closing(Log(folder, self.progress.steps)))
            self.push(stack.pop_all())
        self._returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._metrics = dict.fromkeys(_METRICS, math.nan)

    def _new_agent(self, where: dict[str, Any]) -> SAC:
        spaces = (self._env.observation_space, self._env.action_space)
        obs_dim, action_dim = (math.prod(space.shape or ()) for space in spaces)
        return SAC(obs_dim, action_dim, seed=self.settings.seed, **self.settings.agent, **where)

    def train(self, *, quiet: bool) -> bool:
        """Train, then save. Returns whether the run reached its last step."""
        settings, progress = self.settings, self.progress
        bar = tqdm(total=settings.steps, initial=progress.steps, unit="step", disable=quiet)
        with _stop_requests() as stop:
            try:
                with bar:
                    self._loop(bar, stop)
            except (DivergenceError, InputError):
                # The agent can be saved: it stored nothing of the step that failed.
                self._save()
                raise
            self._save()
        return not stop.is_set()

    def _loop(self, bar: tqdm, stop: threading.Event) -> None:  # type: ignore[type-arg]
        settings, progress, collector = self.settings, self.progress, self._collector
        saved_at = time.monotonic()
        while progress.steps < settings.steps and not stop.is_set():
            started, before = time.perf_counter(), collector.steps
            episodes = collector.step(random=progress.steps < settings.learning_starts)
            stored = collector.steps - before
            progress.steps += stored
            progress.episodes += len(episodes)
            self._update(stop)
            progress.seconds += time.perf_counter() - started
            bar.update(stored)
            if episodes:
                self._returns.extend(episode.reward for episode in episodes)
                bar.set_postfix_str(self._summary(), refresh=False)
            if progress.steps % settings.eval_every < stored or progress.steps >= settings.steps:
                self._evaluate(stop)
                bar.set_postfix_str(self._summary(), refresh=False)
            if time.monotonic() - saved_at >= settings.save_every:
                self._save()
                saved_at = time.monotonic()

    def _update(self, stop: threading.Event) -> None:
        settings, progress = self.settings, self.progress
        due = int((progress.steps - settings.learning_starts) * settings.updates_per_step)
        while progress.updates < due and not stop.is_set():
            count = min(due - progress.updates, _UPDATES_PER_CALL)
            metrics = self.agent.update(count)
            progress.updates += count
            self._metrics = {name: float(metrics[name][-1]) for name in _METRICS}

    def _evaluate(self, stop: threading.Event) -> None:
        episodes, seed = self.settings.eval_episodes, self.settings.seed
        returns = evaluate(self.agent, self._env, episodes, seed, stop.is_set)
        if returns is not None:
            row = {
                "train_return": statistics.fmean(self._returns) if self._returns else math.nan,
                "eval_return": returns.mean(),
                "eval_std": returns.std(),
            }
            self.log.add(dataclasses.asdict(self.progress) | row | self._metrics)

    def _summary(self) -> str:
        parts = [f"return {statistics.fmean(self._returns):.1f}"] if self._returns else []
        if self.log.rows:
            parts.append(f"evaluation {self.log.rows[-1]['eval_return']:.1f}")
        return ", ".join(parts)

    def _save(self) -> None:
        # The record goes second: after a kill between the two, a few steps are played again.
        self.agent.save(self.folder / AGENT)
        write_record(self.folder / RECORD, self.settings, self.progress)
        self.log.plot(self.folder / CURVE, self.settings.env_id)
