"""`hotloop.sb3.SAC`: the methods of Stable-Baselines3's class that the engine takes over."""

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
from hotloop.sb3._support import check_arguments, check_buffer_size, cpu_device

_CONSTRUCTOR = inspect.signature(stable_baselines3.SAC.__init__)
_LOGGED = {
    "alpha": "train/ent_coef",
    "actor_loss": "train/actor_loss",
    "critic_loss": "train/critic_loss",
    "alpha_loss": "train/ent_coef_loss",
}


class SAC(stable_baselines3.SAC):
    """Stable-Baselines3's SAC, with its updates and actions computed by hotloop.

    What the engine can't reproduce raises a `hotloop.InputError` that names it: a feature such as
    gSDE at construction, and a hook or a patched method before the next update.

    Args:
        policy: "MlpPolicy".
        env: A Gymnasium environment, its id, or a `VecEnv`.
        **kwargs: The other arguments of `stable_baselines3.SAC`, with the same defaults.

    Example:
        >>> from hotloop.sb3 import SAC
        >>> model = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}).learn(110)
    """

    @functools.wraps(stable_baselines3.SAC.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _CONSTRUCTOR.bind(self, *args, **kwargs)
        given.arguments["device"] = cpu_device(given.arguments.get("device", "auto"))
        self._engine = Engine()
        super().__init__(*given.args[1:], **given.kwargs)

    def _setup_model(self) -> None:
        check_arguments(self)
        check_buffer_size(self)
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
        """Open a zip that either this class or Stable-Baselines3's saved.

        Args:
            path: The file.
            env: The environment to train on, if any.
            device: "auto" or "cpu".
            *args, **kwargs: As for `stable_baselines3.SAC.load`.

        Example:
            >>> model.save("pendulum")
            >>> SAC.load("pendulum").num_timesteps
            110
        """
        return super().load(path, env, cpu_device(device), *args, **kwargs)

    def load_replay_buffer(
        self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load a pickled replay buffer. If it is refused, the model keeps the one it has.

        Args:
            path: A file that `save_replay_buffer` wrote, here or in Stable-Baselines3.
            truncate_last_traj: Unused: Stable-Baselines3 applies it only to hindsight replay.

        Example:
            >>> model.save_replay_buffer("buffer.pkl")
            >>> model.load_replay_buffer("buffer.pkl")
        """
        present = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            ring_of(self)
        except BaseException:
            self.replay_buffer = present
            raise

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Run updates in one call of the engine. `learn` calls this.

        If training diverges, it raises a `hotloop.DivergenceError` that is also a `ValueError`.

        Args:
            gradient_steps: How many updates to run.
            batch_size: The transitions that each samples.

        Example:
            >>> model.train(100, batch_size=256)
        """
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
        """Return the action for one observation, or those for a batch, and `state` unchanged.

        An actor with a hook or a patch is run by torch, so that the change takes effect.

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
        return super().predict(observation, state, episode_start, deterministic)

    def _act(self, obs: Any, deterministic: bool) -> Array | None:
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

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Run Stable-Baselines3's own loop, with its arguments, so callbacks see no difference."""
        if self.policy.training or "set_training_mode" in vars(self.policy):
            return super().collect_rollouts(*args, **kwargs)
        # The loop begins by setting every module to the mode that it already has, which takes as
        # long as an update. This stand-in takes that one call, and is gone before any callback.
        own = vars(self.policy)
        own["set_training_mode"] = skip_once = lambda _: own.pop("set_training_mode")
        try:
            return super().collect_rollouts(*args, **kwargs)
        finally:
            if own.get("set_training_mode") is skip_once:
                del own["set_training_mode"]


_PREDICT = SAC.predict  # kept apart from the class, where it may be patched
