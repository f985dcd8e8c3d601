"""Compute the actions and updates of one Stable-Baselines3 model with hotloop's SAC programs.

The model keeps all of the state. Each call checks that the engine still shares the model's memory,
and reads the settings again, since a callback may have changed anything.
"""

from __future__ import annotations

import math
import os
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.vec_env import VecNormalize

from hotloop._arrays import Array
from hotloop._errors import DivergenceError, InputError
from hotloop._host import can_run
from hotloop._lock import reentrant_lock
from hotloop._sac.layout import LOG_ALPHA
from hotloop._sac.learner import Learner
from hotloop._sac.options import SETTINGS, Options
from hotloop._sac.policy import Policy
from hotloop._settings import real, whole
from hotloop.sb3._buffer import RingBuffer, as_ring
from hotloop.sb3._detection import Detector, reasons_to_refuse
from hotloop.sb3._features import features
from hotloop.sb3._mirror import Mirror, weight_decay
from hotloop.sb3._support import UnsupportedError, architecture, check_buffer, refuse, refuse_all

if TYPE_CHECKING:
    from stable_baselines3 import SAC

_RATES = {"actor": "actor_lr", "critic": "critic_lr", LOG_ALPHA: "alpha_lr"}
# A linear schedule goes just below 0 when the last rollout overshoots, and SB3 allows that.
_RANGES = SETTINGS | dict.fromkeys(_RATES.values(), (-1e30, 1e30))
_MOST_STEPS = 10**9
_LOG_OF_ZERO = -1000.0
_DIVERGENCE_ADVICE = "Lower learning_rate, or scale the observations and rewards with VecNormalize."

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _renew_locks() -> None:
    # A thread that held one does not exist in the child, which would wait for it for ever.
    for engine in _engines:
        engine._lock = reentrant_lock()


os.register_at_fork(after_in_child=_renew_locks)


class DivergenceValueError(DivergenceError, ValueError):
    """SB3 raises `ValueError` when it diverges, and hyperparameter searches catch that."""


class _Shape(NamedTuple):
    """What an update program depends on, besides the networks and the optimisers."""

    batch_size: int
    n_steps: int
    target_update_interval: int
    normaliser: VecNormalize | None

    @classmethod
    def of(cls, model: SAC, batch_size: int) -> _Shape:
        buffer = model.replay_buffer
        n_steps = buffer.n_steps if isinstance(buffer, NStepReplayBuffer) else 1
        return cls(batch_size, n_steps, model.target_update_interval, model._vec_normalize_env)


class _Binding:
    """A learner that shares its memory with a model, for as long as `mirror` says so."""

    def __init__(self, model: SAC, shape: _Shape) -> None:
        try:
            options = Options(
                obs_dim=get_flattened_obs_dim(model.observation_space),
                action_dim=math.prod(model.action_space.shape or ()),
                **architecture(model.policy),
                batch_size=shape.batch_size,
                n_steps=shape.n_steps,
                target_update_interval=shape.target_update_interval,
                learn_alpha=model.ent_coef_optimizer is not None,
                weight_decay=weight_decay(model),
            )
        except InputError as error:
            refuse(str(error).rstrip("."))
        self.shape = shape
        self.learner = Learner(options, normalises=shape.normaliser is not None)
        self.learner.divergence_advice = _DIVERGENCE_ADVICE
        self.policy = Policy(self.learner)
        self.mirror = Mirror(model, self.learner)
        self.training, self.acting = Detector("train"), Detector("predict")
        # Each call's key is drawn from torch's generator, so whatever seeds SB3 seeds this too.
        self.acting_key = torch.from_numpy(self.policy.rng)
        self.update_key = torch.from_numpy(self.learner.rng)
        self._settings: dict[str, float] = {}

    def read_settings(self, model: SAC, buffer: RingBuffer) -> None:
        """Copy the discount, the rates and the other numbers that callbacks may change."""
        gamma = buffer.gamma if isinstance(buffer, NStepReplayBuffer) else model.gamma
        given: dict[str, Any] = {"gamma": gamma, "tau": model.tau}
        given["target_entropy"] = model.target_entropy  # SB3's set-up has replaced "auto"
        for name, optimiser in self.mirror.optimisers.items():
            given[_RATES[name]] = float(optimiser.param_groups[0]["lr"])
        for name, value in given.items():
            if self._settings.get(name) != value:
                self.learner.settings[name][()] = real(name, value, *_RANGES[name])
                self._settings[name] = value
        if model.ent_coef_optimizer is None:
            alpha = real("ent_coef", model.ent_coef_tensor.item(), 0, 1e30)
            self.learner.params[LOG_ALPHA][0] = math.log(alpha) if alpha else _LOG_OF_ZERO
        if self.shape.normaliser is not None:
            _read_statistics(self.shape.normaliser, self.learner.scaling)


def _read_statistics(env: Any, scaling: dict[str, Array]) -> None:
    mean, scale, limit = 0.0, 1.0, math.inf
    if env.norm_obs:
        mean, limit = env.obs_rms.mean.reshape(-1), env.clip_obs
        scale = 1 / np.sqrt(env.obs_rms.var.reshape(-1) + env.epsilon)
    scaling["obs_mean"][:], scaling["obs_scale"][:], scaling["obs_limit"][()] = mean, scale, limit
    scale, limit = 1.0, math.inf
    if env.norm_reward:
        scale, limit = 1 / math.sqrt(env.ret_rms.var + env.epsilon), env.clip_reward
    scaling["reward_scale"][()], scaling["reward_limit"][()] = scale, limit


def ring_of(model: SAC) -> RingBuffer:
    """The model's replay buffer, in the form that the engine samples."""
    return as_ring(check_buffer(model))


class Engine:
    """Runs one call at a time. It has no state of its own, so a copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._binding: _Binding | None = None
        # Why the model is left to `fuse`. An inspection is slow, so this stays until `attach`.
        self.reason: str | None = None
        self._lock = reentrant_lock()
        _engines.add(self)

    def __reduce__(self) -> tuple[type[Engine], tuple[()]]:
        return Engine, ()

    def attach(self, model: SAC) -> None:
        """Take the model on if the engine can train it as it is now, or else set `reason`."""
        with self._lock:
            self.reason = None
            try:
                self._bind(model, model.batch_size)
                ring_of(model)
            except UnsupportedError as error:
                self._leave(model, error)

    def _bind(self, model: SAC, batch_size: int) -> _Binding:
        """Refuse a model that the engine can't train, or move its tensors to a new learner."""
        if not can_run():
            refuse("a forked process")
        if reasons := reasons_to_refuse(model):
            refuse_all(reasons)
        self._binding = _Binding(model, _Shape.of(model, batch_size))
        return self._binding

    def _leave(self, model: SAC, error: UnsupportedError) -> None:
        if isinstance(buffer := getattr(model, "replay_buffer", None), RingBuffer):
            buffer.make_plain()
        if self._binding is not None:
            self._binding.mirror.drop_unused_state()
        self._binding, self.reason = None, error.reason

    def act(self, model: SAC, obs: Array, deterministic: bool) -> Array | None:
        """Return a row of actions in [-1, 1] for each observation, or `None` if SB3 must act."""
        if self.reason is not None or not can_run():
            return None
        with self._lock:
            binding = self._binding
            if binding is None or not binding.mirror.can_act(model):
                try:
                    binding = self._bind(model, model.batch_size)
                except UnsupportedError as error:
                    self._leave(model, error)
                    return None
            if binding.acting.reasons(model):
                return None
            if not deterministic:
                binding.acting_key.random_()
            try:
                return binding.policy.act(features(model.observation_space, obs), deterministic)
            except DivergenceError as error:
                raise DivergenceValueError(*error.args) from None

    def _ready(self, model: SAC, batch_size: int) -> _Binding:
        binding = self._binding
        if (
            binding is None
            or not can_run()
            or binding.shape != _Shape.of(model, batch_size)
            or not binding.mirror.can_train(model)
        ):
            binding = self._bind(model, batch_size)
        if reasons := binding.training.reasons(model):
            refuse_all(reasons)
        binding.mirror.before_updates()
        return binding

    def update(self, model: SAC, steps: int, batch_size: int) -> dict[str, Array] | None:
        """Run `steps` updates, count those that finish, and return their metrics.

        If the engine can't train the model as it is now, set `reason` and return `None`.
        """
        if type(steps) is not int or not 0 <= steps <= _MOST_STEPS:
            steps = whole("gradient_steps", steps, 0, _MOST_STEPS)
        with self._lock:
            try:
                binding, buffer = self._ready(model, batch_size), ring_of(model)
            except UnsupportedError as error:
                self._leave(model, error)
                return None
            count = buffer.ready_count()
            if steps and not count:
                raise InputError("The replay buffer is empty. Call learn() before train().")
            learner = binding.learner
            binding.read_settings(model, buffer)
            binding.update_key.random_()
            # SB3 counts the interval between target updates from the start of each call.
            learner.target_clock[()] = 0
            try:
                return learner.update(buffer.ring, 0, count, steps)
            except DivergenceError as error:
                raise DivergenceValueError(*error.args) from None
            finally:
                binding.mirror.after_updates()
                model._n_updates += int(learner.target_clock)
