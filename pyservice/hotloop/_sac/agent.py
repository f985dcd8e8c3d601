"""`hotloop.SAC`: the public class, which checks each call and holds the lock while it runs."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hotloop import _backend, _checkpoint
from hotloop._arrays import Array, kind_of
from hotloop._errors import CheckpointError, InputError
from hotloop._lock import ModelLock, to_completion
from hotloop._profile import Profile, check_steps
from hotloop._sac import export, snapshot
from hotloop._sac.given import as_indices, as_noise, as_weights
from hotloop._sac.gradients import batch_fields, gradients
from hotloop._sac.layout import LOG_ALPHA
from hotloop._sac.learner import Learner
from hotloop._sac.options import SETTINGS, Options, check_decay, widths
from hotloop._sac.policy import Policy
from hotloop._sac.replay import Replay
from hotloop._sac.torch_policy import deterministic_policy
from hotloop._settings import check_assignable, choice, flag, real, reported, whole

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self

MAX_STEPS = 10**9

_KIND = "SAC"
_MACHINE = ("backend", "device", "tf32", "threads")  # the options that checkpoints leave out
_RATES = ("actor_lr", "critic_lr", "alpha_lr")


def _parts(options: Options) -> tuple[Learner, Policy, Replay]:
    backend = _backend.select(options.backend, options.device, tf32=options.tf32)
    replay, learner = Replay(options, backend), Learner(options, backend)
    return learner, Policy(learner), replay


class _Setting:
    """A hyper-parameter that may be assigned between calls, without compiling again."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: SAC | None, owner: type) -> Any:
        return self if agent is None else float(agent._learner.settings[self._name])

    def __set__(self, agent: SAC, value: float) -> None:
        agent._set((self._name,), real(self._name, value, *SETTINGS[self._name]))


class SAC:
    """Soft Actor-Critic (Haarnoja et al. 2018, arXiv:1812.05905), with its replay buffer.

    The defaults are Stable-Baselines3's. Actions lie in [-1, 1]. Any thread may call any method,
    and calls on one agent run one at a time. The learning rates, `gamma`, `tau`, `alpha` and
    `target_entropy` may be assigned later. The other options are fixed.

    Args:
        obs_dim, action_dim: The lengths of an observation and of an action.
        hidden: Layer widths, unless `actor_hidden` or `critic_hidden` gives them.
        batch_size: The transitions that one update samples.
        buffer_size: The most transitions that are kept. The oldest are dropped first.
        seed: Fixes the first weights, the batches and the noise. `None` draws a seed.
        activation: "relu", "tanh", "elu", "silu" or "gelu".
        n_critics: How many Q-networks there are.
        target_critics: How many of those, drawn anew each update, form the target (REDQ).
        actor_q: Whether the actor maximises the critics' "min" or "mean". By default it is the
            mean only with `target_critics`.
        dropout, layer_norm: Add these to the critics' hidden layers (DroQ).
        policy_delay: The actor and α are trained on one update in this many, from the first.
        target_update_interval: The same for the target critics.
        n_steps: How many rewards a return sums before it bootstraps.
        gamma: The discount factor.
        tau: The Polyak coefficient: how far the target critics move towards the critics.
        alpha: The entropy coefficient, or its first value if `learn_alpha`.
        target_entropy: The entropy that a learned α aims for. By default it is `-action_dim`.
        lr: Adam's learning rate, unless `actor_lr`, `critic_lr` or `alpha_lr` gives it.
        max_grad_norm: Clips the norm of the actor's gradient, and that of the critics'.
        weight_decay: Decoupled, as in AdamW, on the actor and the critics.
        dtype: "float32" or "float64", for the weights and the buffer.
        backend: "auto", "native", "xla" or "reactant". "auto" is XLA on a GPU, and else native.
        device: "cpu", "cuda" or such as "cuda:1". If it is left out, "auto" and "xla" start on the
            CPU, and move to the GPU of the first CUDA tensor that they are given.
        tf32: Whether XLA may round the operands of matrix products to TF32 on a GPU.
        threads: The most threads that a call of the native engine uses. Results don't depend on it.

    Example:
        >>> agent = hotloop.SAC(obs_dim=3, action_dim=1, hidden=(8,), batch_size=4, buffer_size=99)
        >>> obs, next_obs = np.zeros(3), np.ones(3)
        >>> agent.add(obs, agent.act(obs), 1.0, next_obs, terminated=False)
        >>> metrics = agent.update(10)
        >>> agent
        <SAC obs_dim=3, action_dim=1: 1 transitions stored, 10 updates done>
    """

    gamma = _Setting()
    tau = _Setting()
    target_entropy = _Setting()
    actor_lr = _Setting()
    critic_lr = _Setting()
    alpha_lr = _Setting()

    def __init__(
        self,
        obs_dim: int,
        action_dim: int,
        hidden: Sequence[int] = (256, 256),
        batch_size: int = 256,
        buffer_size: int = 1_000_000,
        seed: int | None = 0,
        *,
        actor_hidden: Sequence[int] | None = None,
        critic_hidden: Sequence[int] | None = None,
        activation: str = "relu",
        n_critics: int = 2,
        target_critics: int | None = None,
        actor_q: str | None = None,
        dropout: float = 0.0,
        layer_norm: bool = False,
        policy_delay: int = 1,
        target_update_interval: int = 1,
        n_steps: int = 1,
        gamma: float = 0.99,
        tau: float = 0.005,
        alpha: float = 1.0,
        learn_alpha: bool = True,
        target_entropy: float | None = None,
        lr: float = 3e-4,
        actor_lr: float | None = None,
        critic_lr: float | None = None,
        alpha_lr: float | None = None,
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        dtype: str = "float32",
        backend: str = "auto",
        device: Any = None,
        tf32: bool = False,
        threads: int | None = None,
    ) -> None:
        shared, lr = widths("hidden", hidden), real("lr", lr, *SETTINGS["actor_lr"])
        actor = shared if actor_hidden is None else widths("actor_hidden", actor_hidden)
        critic = shared if critic_hidden is None else widths("critic_hidden", critic_hidden)
        options = Options(
            obs_dim=obs_dim,
            action_dim=action_dim,
            actor_hidden=actor,
            critic_hidden=critic,
            batch_size=batch_size,
            buffer_size=buffer_size,
            seed=random.SystemRandom().getrandbits(63) if seed is None else seed,
            activation=activation,
            n_critics=n_critics,
            target_critics=target_critics,
            actor_q=actor_q,
            dropout=dropout,
            layer_norm=layer_norm,
            policy_delay=policy_delay,
            target_update_interval=target_update_interval,
            n_steps=n_steps,
            gamma=gamma,
            tau=tau,
            alpha=alpha,
            learn_alpha=learn_alpha,
            target_entropy=target_entropy,
            actor_lr=lr if actor_lr is None else actor_lr,
            critic_lr=lr if critic_lr is None else critic_lr,
            alpha_lr=lr if alpha_lr is None else alpha_lr,
            max_grad_norm=max_grad_norm,
            weight_decay=weight_decay,
            dtype=dtype,
            backend=backend,
            device=device,
            tf32=tf32,
            threads=threads,
        )
        self._assemble(options)

    def _assemble(self, options: Options) -> None:
        self._learner, self._policy, self._replay = _parts(options)
        self._lock = ModelLock()

    def _follow(self, **values: object) -> None:
        """Move to the GPU of any CUDA tensor, if the options allow it. The lock must be held."""
        old = self._learner.backend
        if (backend := old.following(**values)) is not old:
            moved: dict[str, Any] = {"backend": backend.name, "device": backend.device}
            parts = _parts(Options(**self.options | moved))
            snapshot.restore(*parts, snapshot.arrays_of(self._learner, self._policy, self._replay))
            vars(self).update(zip(("_learner", "_policy", "_replay"), parts, strict=True))

    def __setattr__(self, name: str, value: object) -> None:
        if type(self) is SAC:  # a subclass may keep its own arguments under these names
            check_assignable(SAC, name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        sizes = f"obs_dim={self.obs_dim}, action_dim={self.action_dim}"
        return f"<SAC {sizes}: {self.stored} transitions stored, {self.updates} updates done>"

    @property
    def obs_dim(self) -> int:
        """The length of an observation."""
        return self._learner.options.obs_dim

    @property
    def action_dim(self) -> int:
        """The length of an action."""
        return self._learner.options.action_dim

    @reported
    def backend(self) -> str:
        """The back end in use: "native", "xla" or "reactant"."""
        return self._learner.backend.name

    @reported
    def device(self) -> str | None:
        """Where the agent runs: "cpu" or such as "cuda:0". `None` if Reactant chooses."""
        return self._learner.backend.device

    @property
    def options(self) -> dict[str, Any]:
        """Arguments that make a new agent like this one, with the settings as they are now."""
        return snapshot.current_options(self._learner)

    @property
    def stored(self) -> int:
        """How many transitions the buffer holds."""
        return self._replay.count

    @property
    def updates(self) -> int:
        """How many updates the agent has had."""
        return int(self._learner.updates)

    @property
    def alpha(self) -> float:
        """The entropy coefficient. If it is learned, learning continues from an assigned value."""
        return float(np.exp(self._learner.params[LOG_ALPHA][0]))

    @alpha.setter
    def alpha(self, value: float) -> None:
        logarithm = math.log(real("alpha", value, 1e-30, 1e30))
        with self._lock.held():
            self._learner.params[LOG_ALPHA][0] = logarithm

    @property
    def lr(self) -> float:
        """The critics' learning rate. Assigning it sets the actor's and α's too."""
        return float(self.critic_lr)

    @lr.setter
    def lr(self, value: float) -> None:
        self._set(_RATES, real("lr", value, *SETTINGS["actor_lr"]))

    def _set(self, names: tuple[str, ...], value: float) -> None:
        if "actor_lr" in names or "critic_lr" in names:
            check_decay(self._learner.options.weight_decay, (value,))
        with self._lock.held():
            for name in names:
                self._learner.settings[name][()] = value

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        env_ids: Any = None,
    ) -> None:
        """Copy one transition into the replay buffer, or a batch with a leading axis on each.

        Args:
            obs, action, reward: What was seen, done and received. Actions lie in [-1, 1].
            next_obs: What was seen next. At an episode's end, this is not the reset's observation.
            terminated: Whether the episode reached a terminal state. Only this stops the bootstrap.
            truncated: Whether a time limit ended the episode. It matters only if `n_steps > 1`.
            env_ids: The environment of each row, by default its index. An n-step return follows
                one environment until an episode ends, or an `obs` differs from the last `next_obs`.

        Example:
            >>> agent.add(obs, [0.5], -1.0, next_obs, terminated=False, truncated=True)
        """
        with self._lock.held():
            if type(obs) is not np.ndarray:
                self._follow(obs=obs, action=action, next_obs=next_obs)
            self._replay.add(obs, action, reward, next_obs, terminated, truncated, env_ids)

    def act(self, obs: Any, deterministic: bool = False) -> Any:
        """Return an action in [-1, 1] for one observation, or one for each of a batch.

        Acting has its own random stream, so evaluating an agent never changes its updates.

        Args:
            obs: `[obs_dim]` or `[batch, obs_dim]`. A tensor gives a tensor.
            deterministic: Return the squashed mean, in place of a sample.

        Example:
            >>> agent.act(obs).shape
            (1,)
        """
        if type(deterministic) is not bool:
            deterministic = flag("deterministic", deterministic)
        with self._lock.held():
            if type(obs) is np.ndarray:
                return self._policy.act(obs, deterministic)
            self._follow(obs=obs)
            policy, held = self._policy, self._learner.backend.holds(obs)
            action = (policy.act_on_device if held else policy.act)(obs, deterministic)
        return kind_of(obs)(action)

    def update(self, steps: int = 1, *, indices: Any = None, noise: Any = None) -> dict[str, Any]:
        """Train on batches from the replay buffer, in one call of the compiled loop.

        After Ctrl-C or a `DivergenceError`, finished updates are kept and `updates` counts them.

        Args:
            steps: How many updates to run.
            indices: To reproduce another run, its batches: `[steps, batch_size]` positions in the
                buffer, counted from the oldest transition.
            noise: Likewise its standard normal noise, `[steps, 2, batch_size, action_dim]`, for
                the actions at `obs` and then at `next_obs`.

        Returns:
            "critic_loss", "actor_loss" and "alpha", each with a value for every update.

        Example:
            >>> agent.update(5)["critic_loss"].shape
            (5,)
        """
        if type(steps) is not int or not 0 <= steps <= MAX_STEPS:
            steps = whole("steps", steps, 0, MAX_STEPS)
        ids = draws = None
        with self._lock.held():
            replay, options = self._replay, self._learner.options
            if steps and not replay.total:
                raise InputError("The replay buffer is empty. Call add() before update().")
            if indices is not None:
                ids = as_indices(indices, steps, options, replay.count)
            if noise is not None:
                leading = (steps, 2, options.batch_size)
                draws = as_noise(noise, leading, "steps, 2, batch_size", options)
            metrics = self._learner.update(
                replay.rows, replay.oldest, replay.count, steps, ids, draws
            )
        del metrics["alpha_loss"]
        if ids is None and draws is None:
            return metrics
        convert = kind_of(indices, noise)
        return {name: convert(values) for name, values in metrics.items()}

    def profile(self, steps: int = 200) -> Profile:
        """Time each operation of an update. It runs on a copy, so the agent is unchanged.

        Args:
            steps: The most updates to time.

        Example:
            >>> agent.profile(steps=20).steps
            20
        """
        steps = check_steps(steps)
        with self._lock.held():
            replay = self._replay
            if not replay.total:
                raise InputError("The replay buffer is empty. Call add() before profile().")
            return self._learner.profile(replay.rows, replay.oldest, replay.count, steps)

    def grad(self, batch: Any, noise: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Compute the losses and their gradients at the present weights, without training.

        Args:
            batch: `obs`, `action`, `reward`, `next_obs` and `terminated`, by name or in that order.
            noise: Standard normal `[2, batch, action_dim]`, for actions at `obs` and `next_obs`.

        Returns:
            The losses "critic_loss", "actor_loss" and "alpha_loss"; and under each `state_dict` key
            the gradient of the loss that trains that parameter.

        Example:
            >>> batch = [obs], [[0.5]], [1.0], [next_obs], [False]
            >>> losses, grads = agent.grad(batch, noise=np.zeros((2, 1, 1)))
            >>> grads["actor.mu.weight"].shape
            (1, 8)
        """
        fields = batch_fields(batch)
        rows = self._replay.packer.pack(*fields)
        draws = as_noise(noise, (2, len(rows)), "2, batch", self._learner.options)
        with self._lock.held():
            self._follow(obs=fields[0])
            losses, grads = gradients(self._learner, rows, draws)
        convert = kind_of(*fields, noise)
        return (
            {name: convert(loss[()]) for name, loss in losses.items()},
            {key: convert(grad) for key, grad in grads.items()},
        )

    def state_dict(self) -> dict[str, Array]:
        """Return copies of the weights under Stable-Baselines3's policy keys, and "log_ent_coef".

        Example:
            >>> agent.state_dict()["actor.latent_pi.0.weight"].shape
            (8, 3)
        """
        with self._lock.held():
            return {key: array.copy() for key, array in self._learner.params.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy weights into the agent. The optimisers' state stays as it is.

        Args:
            state: What `state_dict` returns, or a Stable-Baselines3 `policy.state_dict()`.
                "log_ent_coef" may be left out.

        Example:
            >>> agent.load_state_dict(hotloop.SAC(3, 1, hidden=(8,), seed=1).state_dict())
        """
        arrays = as_weights(state, self._learner.params)

        def write() -> None:
            for key, array in arrays.items():
                self._learner.params[key][...] = array

        with self._lock.held():
            to_completion(write)

    def to_torch(self) -> torch.nn.Sequential:
        """Return a copy of the deterministic policy as a torch module, which needs no hotloop.

        Example:
            >>> agent.to_torch()(torch.zeros(5, 3)).shape
            torch.Size([5, 1])
        """
        with self._lock.held():
            return deterministic_policy(
                self._learner.options, _backend.on_host(self._learner.params)
            )

    def save(self, path: str | os.PathLike[str], *, buffer: bool = True) -> None:
        """Write a checkpoint, atomically, from which training continues bit for bit.

        Args:
            path: The file to write.
            buffer: Whether to include the replay buffer.

        Example:
            >>> agent.save("agent.safetensors")
        """
        buffer = flag("buffer", buffer)
        with self._lock.held():
            options = {name: x for name, x in self.options.items() if name not in _MACHINE}
            replay = self._replay if buffer else None
            arrays = snapshot.arrays_of(self._learner, self._policy, replay)
            _checkpoint.write(path, _KIND, options, arrays)

    def export(
        self,
        path: str | os.PathLike[str],
        program: str = "act",
        *,
        batch: int = 1,
        deterministic: bool = True,
    ) -> None:
        """Write a program and the present state for `hotloop.Exported`, which needs no Julia.

        Args:
            path: The file to write.
            program: "act" maps observations to actions. "update" trains on the buffer as it is now.
            batch: For "act", how many observations a call takes.
            deterministic: For "act", as in `act`.

        Example:
            >>> agent.export("policy.zip", deterministic=False)
        """
        program = choice("program", program, ("act", "update"))
        acting = whole("batch", batch, 1, 2**20), flag("deterministic", deterministic)
        with self._lock.held():
            if program == "act":
                export.acting(path, self._learner, self._policy, *acting)
            else:
                export.updating(path, self._learner, self._replay)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: str = "auto",
        device: Any = None,
        tf32: bool = False,
        threads: int | None = None,
    ) -> Self:
        """Open a checkpoint that `save` wrote, on any back end.

        Args:
            path: The checkpoint.
            backend, device, tf32, threads: As in the constructor. Checkpoints don't hold these.

        Example:
            >>> hotloop.SAC.load("agent.safetensors").updates == agent.updates
            True
        """
        machine: dict[str, Any] = dict(zip(_MACHINE, (backend, device, tf32, threads), strict=True))
        Options(1, 1, **machine)  # faults in these are not the file's
        options, arrays = _checkpoint.read(path, _KIND)
        agent = cls.__new__(cls)
        try:
            agent._restore(options | machine, arrays)
        except (InputError, TypeError) as error:
            raise CheckpointError(f"{path} can't be loaded as a SAC agent: {error}") from error
        return agent

    def _restore(self, options: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self._assemble(Options(**options))
        snapshot.restore(self._learner, self._policy, self._replay, arrays)

    def __getstate__(self) -> dict[str, Any]:
        parts = ("_replay", "_learner", "_policy", "_lock")
        with self._lock.held():
            arrays = snapshot.arrays_of(self._learner, self._policy, self._replay)
            return {
                "options": self.options,
                "arrays": {name: array.copy() for name, array in arrays.items()},
                "attributes": {name: x for name, x in vars(self).items() if name not in parts},
            }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._restore(state["options"], state["arrays"])
        vars(self).update(state["attributes"])
