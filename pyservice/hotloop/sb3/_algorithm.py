"""`hotloop.sb3.SAC`."""

from __future__ import annotations

import functools
import inspect
import io
import pathlib
from typing import Any, Self

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, RolloutReturn

from hotloop._arrays import Array
from hotloop.sb3._engine import Engine, ring_of
from hotloop.sb3._support import check_arguments, cpu_device

_CONSTRUCTOR = inspect.signature(stable_baselines3.SAC.__init__)
_LOGGED = {
    "alpha": "train/ent_coef",
    "actor_loss": "train/actor_loss",
    "critic_loss": "train/critic_loss",
    "alpha_loss": "train/ent_coef_loss",
}


class SAC(stable_baselines3.SAC):
    """Stable-Baselines3's SAC, with its updates and actions computed by hotloop.

    The constructor, `learn`, `predict`, `save` and `load` are used as they are there. What can't be
    accelerated, such as gSDE or image observations, raises `hotloop.InputError` at construction.
    """

    @functools.wraps(stable_baselines3.SAC.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _CONSTRUCTOR.bind(self, *args, **kwargs)
        given.arguments["device"] = cpu_device(given.arguments.get("device", "auto"))
        self._engine = Engine()
        super().__init__(*given.args[1:], **given.kwargs)

    def _setup_model(self) -> None:
        check_arguments(self)
        super()._setup_model()
        ring_of(self)
        self._engine.bind(self, self.batch_size)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_engine"]

    @classmethod
    def load(
        cls,
        path: str | pathlib.Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        *args: Any,
        **kwargs: Any,
    ) -> Self:
        """Open a zip that either this class or Stable-Baselines3's saved."""
        return super().load(path, env, cpu_device(device), *args, **kwargs)

    def load_replay_buffer(
        self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load a pickled buffer. If it is refused, the present one stays."""
        present = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            ring_of(self)
        except BaseException:
            self.replay_buffer = present
            raise

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Run `gradient_steps` updates in one call of the engine."""
        optimisers = (self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer)
        self._update_learning_rate([one for one in optimisers if one is not None])
        metrics = self._engine.update(self, gradient_steps, batch_size)
        if self.ent_coef_optimizer is None:
            del metrics["alpha_loss"]
        record = self.logger.record
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in metrics.items() if gradient_steps else ():
            mean = values[0] if gradient_steps == 1 else values.mean(dtype=np.float64)
            record(_LOGGED[name], float(mean))

    def predict(
        self,
        observation: Array | dict[str, Array],
        state: tuple[Array, ...] | None = None,
        episode_start: Array | None = None,
        deterministic: bool = False,
    ) -> tuple[Array, tuple[Array, ...] | None]:
        """The action for one observation, or those for a batch, and `state` as it was."""
        shape = self.observation_space.shape
        if isinstance(observation, np.ndarray) and observation.size:
            if observation.shape == shape:
                actions = self._act(observation[None], bool(deterministic))
                return self.policy.unscale_action(actions)[0], state
            if observation.shape[1:] == shape:
                actions = self._act(observation, bool(deterministic))
                return self.policy.unscale_action(actions), state
        # SB3 converts, or explains, everything else.
        return super().predict(observation, state, episode_start, deterministic)

    def _act(self, obs: Any, deterministic: bool) -> Array:
        actions = self._engine.act(self, obs, deterministic)
        return actions.reshape(len(obs), *(self.action_space.shape or ()))

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        overridden = getattr(self.predict, "__func__", None) is not SAC.predict
        if self.num_timesteps < learning_starts or action_noise is not None or overridden:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        actions = self._act(self._last_obs, deterministic=False)
        return self.policy.unscale_action(actions), actions

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Stable-Baselines3's own loop, so callbacks see the same events and locals."""
        if self.policy.training:
            return super().collect_rollouts(*args, **kwargs)
        # The loop begins by setting every module to the mode that it already has, which takes as
        # long as an update. This stand-in takes that one call, and is gone before any callback.
        own = vars(self.policy)
        own["set_training_mode"] = lambda _: own.pop("set_training_mode")
        try:
            return super().collect_rollouts(*args, **kwargs)
        finally:
            own.pop("set_training_mode", None)
