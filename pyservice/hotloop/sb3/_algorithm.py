"""`hotloop.sb3.SAC`: the methods of Stable-Baselines3's class that the engine takes over."""

from __future__ import annotations

import contextlib
import functools
import io
import pathlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import stable_baselines3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise

from hotloop._arrays import Array
from hotloop.sb3._accelerated import Accelerated, drop_in
from hotloop.sb3._detection import reasons_to_refuse
from hotloop.sb3._engine import Engine, ring_of
from hotloop.sb3._support import UnsupportedError, check_arguments, check_buffer_size

_LOGGED = {
    "alpha": "train/ent_coef",
    "actor_loss": "train/actor_loss",
    "critic_loss": "train/critic_loss",
    "alpha_loss": "train/ent_coef_loss",
}


@drop_in
class SAC(Accelerated, stable_baselines3.SAC):
    """Stable-Baselines3's SAC, with its updates and actions computed by hotloop.

    The built-in engine computes them where it gives exactly what Stable-Baselines3 would. With
    anything else, such as gSDE or a hook, Stable-Baselines3's own code runs through `fuse`.

    Args:
        policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a class.
        env: A Gymnasium environment, its id, or a `VecEnv`.
        **kwargs: The other arguments of `stable_baselines3.SAC`, with the same defaults.

    Example:
        >>> from hotloop.sb3 import SAC
        >>> model = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}).learn(110)
    """

    @functools.cached_property
    def _engine(self) -> Engine:
        return Engine()

    def _setup_model(self) -> None:
        with contextlib.suppress(UnsupportedError):
            check_arguments(self)
            check_buffer_size(self)
        super()._setup_model()
        self._engine.attach(self)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self._engine.reason is not None:  # it may have gone
            self._engine.attach(self)
        return super()._setup_learn(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_engine"]

    def _quick_set_mode(self) -> Callable[[bool], None] | None:
        # The engine never leaves evaluation mode, and it looks for patches of that method itself.
        is_idle = self._engine.reason is None and not self.policy.training
        if is_idle and "set_training_mode" not in vars(self.policy):
            return lambda _: None
        return super()._quick_set_mode()

    def explain(self) -> str:
        """Say whether the built-in engine, `fuse` or torch trains the model, and why.

        Example:
            >>> model.explain()
            'Training runs on the built-in engine.'
        """
        if not (reason := self._engine.reason or "; ".join(reasons_to_refuse(self))):
            return "Training runs on the built-in engine."
        return f"The built-in engine does not take {reason}.\n{super().explain()}"

    def load_replay_buffer(
        self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load a pickled replay buffer. If it is refused, the model keeps the one it has.

        Args:
            path: A file that `save_replay_buffer` wrote, here or in Stable-Baselines3.
            truncate_last_traj: With hindsight replay, whether the last episode counts as over.

        Example:
            >>> model.save_replay_buffer("buffer.pkl")
            >>> model.load_replay_buffer("buffer.pkl")
        """
        present = getattr(self, "replay_buffer", None)
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            if self._engine.reason is None:
                with contextlib.suppress(UnsupportedError):  # the next update takes `fuse`
                    ring_of(self)
        except BaseException:
            self.replay_buffer = present
            raise

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Run updates. `learn` calls this.

        If training diverges, it raises a `ValueError`, as Stable-Baselines3 does.

        Args:
            gradient_steps: How many updates to run.
            batch_size: The transitions that each samples.

        Example:
            >>> model.train(100, batch_size=256)
        """
        metrics = None
        if not self._compiled.is_training and self._engine.reason is None:
            optimisers = (self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer)
            self._update_learning_rate([one for one in optimisers if one is not None])
            metrics = self._engine.update(self, gradient_steps, batch_size)
        if metrics is None:
            super().train(gradient_steps, batch_size)
            return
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
        """Return the action for one observation, or those for a batch, and `state` unchanged.

        Args:
            observation: One observation or a batch.
            state, episode_start: Unused: they are for recurrent policies.
            deterministic: Return the policy's mode, in place of a sample.

        Example:
            >>> action, _ = model.predict(np.zeros(3), deterministic=True)
            >>> action.shape
            (1,)
        """
        shape = self.observation_space.shape
        if isinstance(observation, np.ndarray) and observation.size:
            is_single = observation.shape == shape
            if is_single or observation.shape[1:] == shape:
                batch = observation[None] if is_single else observation
                if (actions := self._act(batch, bool(deterministic))) is not None:
                    actions = self.policy.unscale_action(actions)
                    return actions[0] if is_single else actions, state
        # SB3 converts or explains any other input, and runs an actor that has been changed.
        actions, state = super().predict(observation, state, episode_start, deterministic)
        return cast(Array, actions), state

    def _act(self, obs: Any, deterministic: bool) -> Array | None:
        if self._compiled.is_training:  # `fuse` must see the actor's work
            return None
        if (actions := self._engine.act(self, obs, deterministic)) is None:
            return None
        return actions.reshape(len(obs), *(self.action_space.shape or ()))

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[Array, Array]:
        overridden = getattr(self.predict, "__func__", None) is not _PREDICT
        is_plain = self.num_timesteps >= learning_starts and action_noise is None and not overridden
        if is_plain and (actions := self._act(self._last_obs, deterministic=False)) is not None:
            return self.policy.unscale_action(actions), actions
        return super()._sample_action(learning_starts, action_noise, n_envs)


_PREDICT = SAC.predict  # kept apart from the class, where it may be patched
