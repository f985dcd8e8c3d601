"""Everything that an update changes, and the calls that run updates on a replay buffer."""

from __future__ import annotations

import math

import numpy as np

from hotloop._arrays import Array, aligned_zeros
from hotloop._backend import NATIVE, Backend, Call, Stored
from hotloop._bridge import Option
from hotloop._errors import DivergenceError
from hotloop._memory import require_memory, reserve
from hotloop._profile import Profile, profile, require_native
from hotloop._sac.layout import LOG_ALPHA, parameters
from hotloop._sac.options import SETTINGS, Options

METRICS = ("critic_loss", "actor_loss", "alpha", "alpha_loss")

# Each optimiser's name here, which starts its parameters' keys, and in the Julia model.
_OPTIMISERS = {"actor": "actor", "critic": "critics", LOG_ALPHA: "log_alpha"}
# Runs up to this long write their metrics to memory that stays bound.
_SHORT_RUN = 256
# Its exponential is 0 in either precision, and unlike -inf it is a finite weight.
_LOG_OF_ZERO = -1000.0


def working_bytes(options: Options, batch_size: int) -> int:
    """Roughly what weights, moments, gradients and one batch's activations take."""
    weights = sum(math.prod(parameter.shape) for parameter in parameters(options))
    critic = options.obs_dim + options.action_dim + sum(options.critic_hidden)
    units = options.row_width + sum(options.actor_hidden) + options.n_critics * critic
    return (4 * weights + 4 * units * batch_size) * np.dtype(options.dtype).itemsize


class Learner:
    """Weights, optimisers and clocks. One thread at a time.

    Every array stays bound to the programs, so change it in place: `settings["tau"][()] = 0.01`.
    Those of `state` are the back end's.

    - `params`, and Adam's `m` and `v`: by `state_dict` key, in torch's layout.
    - `adam_steps`: the step counts of "actor", "critic" and "log_ent_coef".
    - `updates`, `target_clock`: the actor, and the targets, move when theirs is a multiple of
      their interval. Each update adds 1 to both.
    - `settings`: `options.SETTINGS`, as 0-d arrays.
    - `scaling`: used if `normalises`. A sampled observation becomes
      `clip((obs - obs_mean) * obs_scale, ±obs_limit)`, and a reward
      `clip(reward * reward_scale, ±reward_limit)`.
    """

    divergence_advice = (
        "Lower the learning rates, scale the observations and rewards, or set max_grad_norm."
    )

    def __init__(
        self, options: Options, backend: Backend = NATIVE, *, normalises: bool = False
    ) -> None:
        require_memory(
            working_bytes(options, options.batch_size),
            f"Networks of {options.actor_hidden} and {options.critic_hidden} with "
            f"batch_size={options.batch_size}",
            "Make hidden, n_critics or batch_size smaller.",
        )
        self.options, self.normalises, dtype = options, normalises, options.dtype
        self.backend, self.layout, zeros = backend, parameters(options), backend.zeros
        self.params = {p.key: zeros(p.shape, dtype) for p in self.layout}
        trained = [p for p in self.layout if p.key.partition(".")[0] in _OPTIMISERS]
        self.m = {p.key: zeros(p.shape, dtype) for p in trained}
        self.v = {p.key: zeros(p.shape, dtype) for p in trained}
        self.adam_steps = {name: zeros((), np.int64) for name in _OPTIMISERS}
        self.latest_losses = {name: zeros((), dtype) for name in ("actor", "alpha")}
        self.updates, self.target_clock = zeros((), np.int64), zeros((), np.int64)
        self.rng = backend.place(np.array([options.seed, 0], np.int64))
        self.settings = {
            name: np.array(value, np.float64)
            for name in SETTINGS
            if (value := getattr(options, name)) is not None
        }
        self.scaling = {
            "obs_mean": np.zeros(options.obs_dim, dtype),
            "obs_scale": np.ones(options.obs_dim, dtype),
            "obs_limit": np.array(np.inf, dtype),
            "reward_scale": np.ones((), dtype),
            "reward_limit": np.array(np.inf, dtype),
        }
        self._oldest, self._count = np.zeros((), np.int64), np.zeros((), np.int64)
        self._metrics = {name: aligned_zeros((_SHORT_RUN,), dtype) for name in METRICS}
        self._usual: tuple[Stored, Call] | None = None
        # The latest short run's part of the metrics. Slicing is slow once a step has run.
        self._latest: tuple[int, dict[str, Array]] = -1, {}
        self._initialise()

    def _initialise(self) -> None:
        """As `torch.nn.Linear` does, with each target a copy of its critic."""
        random = np.random.default_rng(self.options.seed)
        for key, _, shape, fan_in, fill in self.layout:
            if key.startswith("critic_target."):
                self.params[key][...] = self.params[key.replace("critic_target", "critic")]
            elif fan_in:
                self.params[key][...] = random.uniform(-1, 1, shape) / math.sqrt(fan_in)
            else:
                self.params[key][...] = fill
        alpha = self.options.alpha
        self.params[LOG_ALPHA][...] = math.log(alpha) if alpha else _LOG_OF_ZERO

    def state(self) -> dict[str, Stored]:
        """Every array that updates change, not copied, under the names that checkpoints use."""
        groups = {
            "params": self.params,
            "adam.m": self.m,
            "adam.v": self.v,
            "adam.steps": self.adam_steps,
            "latest_loss": self.latest_losses,
            "clock": {"updates": self.updates, "target": self.target_clock},
            "rng": {"update": self.rng},
        }
        return {f"{group}.{key}": x for group, named in groups.items() for key, x in named.items()}

    def ports(self) -> dict[str, Stored]:
        """The arrays by the names that the update program gives them."""
        agent = {"updates": self.updates, "target_clock": self.target_clock}
        agent |= {f"losses.{name}": x for name, x in self.latest_losses.items()}
        agent |= {f"optimisers.{_OPTIMISERS[n]}.steps": x for n, x in self.adam_steps.items()}
        for key, path, *_ in self.layout:
            agent[f"params.{path}"] = self.params[key]
            if key in self.m:
                owner, dot, rest = path.partition(".")
                slot = f"optimisers.{owner}.slots{dot}{rest}"
                agent[f"{slot}.m"], agent[f"{slot}.v"] = self.m[key], self.v[key]
        return {
            **{f"state.agent.{name}": x for name, x in agent.items()},
            **{f"hyper.settings.{name}": x for name, x in self.settings.items()},
            **{f"hyper.scaling.{name}": x for name, x in self.scaling.items()},
            "state.rng": self.rng,
            "hyper.oldest": self._oldest,
            "hyper.count": self._count,
        }

    def recipe(
        self, capacity: int, indices: bool = False, noise: bool = False
    ) -> dict[str, Option]:
        """The update program's options, for a buffer and for what the caller gives."""
        given = {"given_indices": indices, "given_noise": noise}
        own = {"capacity": capacity, "normalises": self.normalises}
        return {**self.options.update_recipe(), **own, **given}

    def _bind(
        self, buffer: Stored, metrics: dict[str, Array], indices: Array | None, noise: Array | None
    ) -> Call:
        recipe = self.recipe(len(buffer), indices is not None, noise is not None)
        program = self.backend.compile("sac_update", self.options.threads, **recipe)
        given = {"hyper.buffer": buffer, "data.indices": indices, "data.noise": noise}
        arrays = self.ports() | {f"output.{name}": x for name, x in metrics.items()}
        return program.bind(arrays | {name: x for name, x in given.items() if x is not None})

    def update(
        self,
        buffer: Stored,
        oldest: int,
        count: int,
        steps: int,
        indices: Array | None = None,
        noise: Array | None = None,
    ) -> dict[str, Array]:
        """Run `steps` updates, and return each of `METRICS` as a new `[steps]` array.

        `buffer` is a ring of `[capacity, row_width]`, laid out as `replay` describes, of which
        `count` rows (at least 1) from row `oldest` on are filled. `indices` and `noise` are the
        caller's to check.
        """
        short = steps <= _SHORT_RUN
        metrics = self._metrics if short else self._long_metrics(steps)
        if short and indices is None and noise is None:
            if self._usual is None or self._usual[0] is not buffer:
                self._usual = buffer, self._bind(buffer, metrics, None, None)
            call = self._usual[1]
        else:
            call = self._bind(buffer, metrics, indices, noise)
        self._oldest[()], self._count[()] = oldest, count
        if (failure := call.run(steps)) is not None:
            raise DivergenceError(
                f"Training diverged at step {failure.step} of this call, after {int(self.updates)} "
                f"updates in all: {failure.message}. That step stored nothing, and those before "
                f"it stand. {self.divergence_advice}"
            )
        if not short:
            return metrics
        if self._latest[0] != steps:
            self._latest = steps, {name: x[:steps] for name, x in metrics.items()}
        return {name: x.copy() for name, x in self._latest[1].items()}

    def profile(self, buffer: Stored, oldest: int, count: int, steps: int) -> Profile:
        require_native(self.backend.name)
        self._oldest[()], self._count[()] = oldest, count
        return profile(self._bind(buffer, self._long_metrics(steps), None, None), steps)

    def _long_metrics(self, steps: int) -> dict[str, Array]:
        what, remedy = f"the metrics of steps={steps}", "Split them over several calls."
        return {name: reserve((steps,), self.options.dtype, what, remedy) for name in METRICS}
