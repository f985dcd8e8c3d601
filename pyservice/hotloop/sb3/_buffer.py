"""Stable-Baselines3's replay buffers, with their arrays as views of the engine's ring.

A row of the ring is `obs, action, next_obs, reward, link`, as `julia/src/models/replay.jl` says.
Links, and the one-hot form of categorical observations, are derived from arrays kept beside it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from hotloop._arrays import Array, aligned_zeros, require_finite
from hotloop._errors import InputError
from hotloop.sb3._features import CATEGORICAL, features
from hotloop.sb3._origin import is_stock

_VIEWS = ("observations", "actions", "next_observations", "rewards")
_FLAGS = ("dones", "timeouts")
_OBSERVATIONS = ("observations", "next_observations")
_ARGUMENTS = ("obs", "action", "next_obs", "reward")
_TERMINATED = -1


def _field(name: str) -> Any:
    """One of SB3's arrays. Assigning to it copies, so that it stays what the engine reads."""

    def read(buffer: RingBuffer) -> Array:
        if name in buffer._beside:
            buffer._derived_at = None  # the caller may be about to write to it
        return buffer._fields[name]

    def write(buffer: RingBuffer, value: Array) -> None:
        field = read(buffer)
        if np.shape(value) != field.shape:
            raise InputError(
                f"replay_buffer.{name} has shape {field.shape}, and can't take {np.shape(value)}. "
                "Assign a new ReplayBuffer to the model instead."
            )
        field[...] = value

    return property(read, write)


class RingBuffer(ReplayBuffer):
    """A `ReplayBuffer` that the engine samples in place. It pickles as a plain one."""

    plain: type[ReplayBuffer] = ReplayBuffer

    observations = _field("observations")
    actions = _field("actions")
    next_observations = _field("next_observations")
    rewards = _field("rewards")
    dones = _field("dones")
    timeouts = _field("timeouts")

    ring: Array
    _rows: Array  # the ring as [step, environment, column]
    _fields: dict[str, Array]
    _beside: tuple[str, ...]  # the fields that are not views
    _incoming: Array
    _incoming_views: tuple[Array, ...]
    # The `(pos, full)` at which the ring agrees with the fields beside it.
    _derived_at: tuple[int, bool] | None

    def add(
        self,
        obs: Array,
        next_obs: Array,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every environment, unless a value is not finite."""
        if "ring" not in vars(self):  # a wrapper has kept this method since before `make_plain`
            type(self).add(self, obs, next_obs, action, reward, done, infos)
            return
        if not is_stock(self.plain.add):  # a patch, which writes through the fields
            self._derived_at = None
            super().add(obs, next_obs, action, reward, done, infos)
            return
        incoming, views, pos = self._incoming, self._incoming_views, self.pos
        categorical = self._beside != _FLAGS
        views[0][...] = self._one_hot(obs, "obs") if categorical else obs
        views[1][...] = action.reshape(views[1].shape)
        views[2][...] = self._one_hot(next_obs, "next_obs") if categorical else next_obs
        views[3][...] = reward
        if not np.isfinite(incoming).all():
            for name, view in zip(_ARGUMENTS, views, strict=True):
                require_finite(name, view)

        current, self._derived_at = self._derived_at == (pos, self.full), None
        dones, timeouts = self._fields["dones"], self._fields["timeouts"]
        dones[pos] = done
        if self.handle_timeout_termination:
            timeouts[pos] = np.array([info.get("TimeLimit.truncated", False) for info in infos])
        if categorical:
            for name, value in zip(_OBSERVATIONS, (obs, next_obs), strict=True):
                self._fields[name][pos] = value.reshape(self.n_envs, -1)
        if pos or self.full:
            self._link(pos - 1, goes_on=True)
        self._rows[pos] = incoming
        self._link(pos, goes_on=False)
        self.pos, self.full = (pos + 1) % self.buffer_size, self.full or pos + 1 == self.buffer_size
        if current:
            self._derived_at = (self.pos, self.full)

    def _one_hot(self, obs: Array, name: str) -> Array:
        return features(self.observation_space, obs.reshape(-1, *self.obs_shape), name)

    def _link(self, steps: int | slice, *, goes_on: bool) -> None:
        """Write the links of `steps`, where `goes_on` says whether a later step is stored."""
        dones, timeouts = self._fields["dones"][steps], self._fields["timeouts"][steps]
        links = self._rows[steps, :, -1]
        links[...] = self.n_envs if goes_on else 0
        if np.count_nonzero(dones) or np.count_nonzero(timeouts):
            links[(dones != 0) | (timeouts != 0)] = 0
            links[(dones != 0) & (timeouts == 0)] = _TERMINATED

    def ready_count(self) -> int:
        """The number of transitions, once the ring reflects any edits made from outside."""
        if self._derived_at != (self.pos, self.full):
            if not 0 <= self.pos <= len(self._rows) == self.buffer_size:
                raise InputError(
                    f"replay_buffer has pos {self.pos} and buffer_size {self.buffer_size}, but it "
                    f"was made for {len(self._rows)} steps. Assign a new ReplayBuffer instead."
                )
            filled = slice(self.size())
            if self._beside != _FLAGS:
                views = _split(self._rows[filled], self._incoming_views[0].shape[1:])
                for name, view in zip(_OBSERVATIONS, views[::2], strict=True):
                    view[...] = self._one_hot(self._fields[name][filled], name).reshape(view.shape)
            self._link(filled, goes_on=True)
            self._link(self.pos - 1, goes_on=False)
            self._derived_at = (self.pos, self.full)
        return min(self.size() * self.n_envs, len(self.ring))

    def _get_samples(
        self, batch_inds: Array, env: VecNormalize | None = None
    ) -> ReplayBufferSamples:
        if "ring" not in vars(self):  # as in `add`
            return type(self)._get_samples(self, batch_inds, env)
        derived_at = self._derived_at
        samples = super()._get_samples(batch_inds, env)
        self._derived_at = derived_at  # sampling leaves the fields as they were
        return samples

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (self.plain,), self._plain_state()

    def make_plain(self) -> None:
        """Undo `as_ring`, in place. The arrays stay views of the ring."""
        self.__dict__, kind = self._plain_state(), self.plain
        self.__class__ = kind  # type: ignore[assignment]

    def _plain_state(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in RingBuffer.__annotations__}
        state |= self._fields
        for name in _OBSERVATIONS:
            state[name] = state[name].astype(self.observation_space.dtype, copy=False)
        return state


class NStepRingBuffer(RingBuffer, NStepReplayBuffer):
    """The same for `NStepReplayBuffer`."""

    plain = NStepReplayBuffer


RING_CLASSES = {ring.plain: ring for ring in (RingBuffer, NStepRingBuffer)}


def _split(rows: Array, obs_shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Views of `rows`, in the order of `_VIEWS`."""
    size, shape = math.prod(obs_shape), rows.shape[:-1] + obs_shape
    obs, next_obs = rows[..., :size], rows[..., -2 - size : -2]
    return obs.reshape(shape), rows[..., size : -2 - size], next_obs.reshape(shape), rows[..., -2]


def as_ring(buffer: Any) -> RingBuffer:
    """Turn one of SB3's buffers into a ring, in place, since its owner may go on adding to it."""
    if not isinstance(buffer, RingBuffer):
        space, shape = buffer.observation_space, buffer.obs_shape
        beside: tuple[str, ...] = _FLAGS
        if isinstance(space, CATEGORICAL):
            shape, beside = (get_flattened_obs_dim(space),), _FLAGS + _OBSERVATIONS
        width = 2 * math.prod(shape) + buffer.action_dim + 2
        rows = aligned_zeros((buffer.buffer_size, buffer.n_envs, width), np.float32)
        fields = dict(zip(_VIEWS, _split(rows, shape), strict=True))
        filled = slice(buffer.size())
        for name in fields.keys() - beside:
            fields[name][filled] = getattr(buffer, name)[filled]
        fields |= {name: getattr(buffer, name) for name in beside}
        incoming = np.zeros(rows.shape[1:], np.float32)

        buffer.__dict__ = {k: v for k, v in vars(buffer).items() if k not in fields}
        buffer.ring, buffer._rows, buffer._fields = rows.reshape(-1, width), rows, fields
        buffer._incoming, buffer._incoming_views = incoming, _split(incoming, shape)
        buffer._beside, buffer._derived_at = beside, None
        buffer.__class__ = RING_CLASSES[type(buffer)]
    ring: RingBuffer = buffer
    return ring
