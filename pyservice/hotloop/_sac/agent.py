"""`hotloop.SAC`."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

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

MAX_STEPS = 10**9

_KIND = "SAC"
_MACHINE = ("backend", "device", "tf32", "threads")  # the options that checkpoints leave out
_RATES = ("actor_lr", "critic_lr", "alpha_lr")


def _parts(options: Options) -> tuple[Learner, Policy, Replay]:
    backend = _backend.select(options.backend, options.device, tf32=options.tf32)
    replay, learner = Replay(options, backend), Learner(options, backend)
    return learner, Policy(learner), replay


class _Setting:
    """A number that may be assigned between calls, which compiles nothing."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: SAC | None, owner: type) -> Any:
        return self if agent is None else float(agent._learner.settings[self._name])

    def __set__(self, agent: SAC, value: float) -> None:
        agent._set((self._name,), real(self._name, value, *SETTINGS[self._name]))


class SAC:
    """Soft Actor-Critic (Haarnoja et al. 2018, arXiv:1812.05905), with its replay buffer.

    The defaults are Stable-Baselines3's. Actions lie in [-1, 1]. Any thread may call any method,
    and calls on one agent take turns.

    Args:
        hidden: Layer widths, unless `actor_hidden` or `critic_hidden` gives them.
        activation: "relu", "tanh", "elu", "silu" or "gelu".
        target_critics: How many of the `n_critics`, drawn anew each step, form the target (REDQ).
        actor_q: Whether the actor climbs the critics' "min" or "mean". By default it is the mean
            only with `target_critics`.
        dropout, layer_norm: In the critics' hidden layers (DroQ).
        policy_delay: The actor and α move on the first update, and then on every so many.
        target_update_interval: Likewise for the target critics.
        n_steps: How many rewards a return sums before it bootstraps.
        alpha: The entropy coefficient, or where it starts if `learn_alpha`.
        target_entropy: By default `-action_dim`.
        lr: Adam's rate, unless `actor_lr`, `critic_lr` or `alpha_lr` gives it.
        max_grad_norm: A limit on the norm of the actor's gradient, and on that of the critics'.
        weight_decay: Decoupled, as in AdamW, on the actor and the critics.
        backend: "auto", "native", "xla" or "reactant". "auto" is XLA on a GPU, and else native.
        device: "cpu", "cuda" or such as "cuda:1". If it is left out, "auto" and "xla" start on the
            CPU, and move to the GPU of the first CUDA tensor that they are given.
        tf32: Whether XLA may round the operands of matrix products to TF32 on a GPU.
        threads: The most threads that a call of the native engine uses. Results don't depend on it.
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
        return self._learner.options.obs_dim

    @property
    def action_dim(self) -> int:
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
        """The entropy coefficient now. If it is learned, it goes on from what is assigned."""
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
        """Copy one transition, or a batch of them, into the buffer.

        Only `terminated` stops the bootstrap. The last two arguments matter to n-step returns:
        row `i` comes from environment `env_ids[i]`, or `i` by default. It continues that
        environment's previous transition, unless that one was terminated or truncated, or its
        `next_obs` differs from this `obs`.
        """
        with self._lock.held():
            if type(obs) is not np.ndarray:
                self._follow(obs=obs, action=action, next_obs=next_obs)
            self._replay.add(obs, action, reward, next_obs, terminated, truncated, env_ids)

    def act(self, obs: Any, deterministic: bool = False) -> Any:
        """An action for one observation, or one for each of a batch. It never changes updates."""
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
        """Run `steps` updates, and return "critic_loss", "actor_loss" and "alpha" for each.

        To replay a run, give `indices` `[steps, batch_size]`, which count stored transitions from
        the oldest, and standard normal `noise` `[steps, 2, batch_size, action_dim]`, for the
        actions at `obs` and then at `next_obs`.

        After Ctrl-C or a `DivergenceError` the finished steps stand, and `updates` counts them.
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
        """Time each operation over up to `steps` updates of a copy. It changes nothing."""
        steps = check_steps(steps)
        with self._lock.held():
            replay = self._replay
            if not replay.total:
                raise InputError("The replay buffer is empty. Call add() before profile().")
            return self._learner.profile(replay.rows, replay.oldest, replay.count, steps)

    def grad(self, batch: Any, noise: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The losses and their gradients at the present weights. It changes nothing.

        `batch` holds `obs`, `action`, `reward`, `next_obs` and `terminated`, by name or in that
        order, and `noise` is `[2, batch, action_dim]`. The losses are "critic_loss", "actor_loss"
        and "alpha_loss". Each gradient, under its `state_dict` key, is that of its own loss.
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
        """Copies of the weights under Stable-Baselines3's policy keys, and "log_ent_coef"."""
        with self._lock.held():
            return {key: array.copy() for key, array in self._learner.params.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy weights in. "log_ent_coef" may be left out. The optimisers stay as they are."""
        arrays = as_weights(state, self._learner.params)

        def write() -> None:
            for key, array in arrays.items():
                self._learner.params[key][...] = array

        with self._lock.held():
            to_completion(write)

    def to_torch(self) -> torch.nn.Sequential:
        """A copy of the deterministic policy as a plain torch module, from `obs` to `action`."""
        with self._lock.held():
            return deterministic_policy(
                self._learner.options, _backend.on_host(self._learner.params)
            )

    def save(self, path: str | os.PathLike[str], *, buffer: bool = True) -> None:
        """Write all that training needs to go on bit for bit. `buffer=False` leaves that out."""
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

        "act" maps `batch` observations to actions. "update" trains on the buffer as it is now.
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
        """The agent that `save` wrote to `path`, on any back end."""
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
