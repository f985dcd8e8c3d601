"""Each kind of model's operations. A method takes a decoded body, and returns a result.

One that changes the model sets `changed` first, to a function that says what it changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hotloop import SAC, Embedding
from hotloop._arrays import Array, as_floats, require_finite
from hotloop._backend import Placement
from hotloop._embedding import _changes as table_changes
from hotloop._embedding._options import SLOTS, check_options
from hotloop._errors import InputError
from hotloop._sac import changes as agent_changes
from hotloop._sac.learner import working_bytes
from hotloop._service import gradients, schemas
from hotloop._service.settings import Limits
from hotloop._service.wire import check

Fields = Mapping[str, Any]
Result = dict[str, Any] | None


class Saved(NamedTuple):
    options: Fields
    arrays: Mapping[str, Array]


class Agent:
    OPERATIONS = frozenset({"transitions", "update", "act", "grad", "get_state", "put_state"})

    @staticmethod
    def resolved(arguments: Fields, limits: Limits) -> Fields:
        """The arguments in one spelling, so that those of equal models are equal."""
        names = ("actor_lr", "critic_lr", "alpha_lr")
        rates = {x: arguments["lr"] if arguments[x] is None else arguments[x] for x in names}
        decay = {"weight_decay": arguments["weight_decay"]}
        return vars(gradients.sac_options(arguments, limits)) | rates | decay

    @staticmethod
    def size(arguments: Fields, limits: Limits) -> int:
        options = gradients.sac_options(arguments, limits)
        buffer = options.buffer_size * options.row_width * np.dtype(options.dtype).itemsize
        return buffer + working_bytes(options, options.batch_size)

    def __init__(
        self, arguments: Fields, limits: Limits, placement: Placement, saved: Saved | None = None
    ) -> None:
        where = placement.unless(arguments["backend"])._asdict()
        if saved is None:
            self._agent = SAC(**{**arguments, **where})
        else:
            self._agent = agent_changes.restore({**saved.options, **where}, saved.arrays)
        self._limits, self._arguments = limits, arguments
        self.changed: Callable[[], dict[str, Array]] | None = None

    def everything(self) -> Saved:
        return Saved(*agent_changes.everything(self._agent))

    def apply(self, changes: Mapping[str, Array]) -> None:
        agent_changes.apply(self._agent, changes)

    def describe(self) -> dict[str, Any]:
        agent = self._agent
        # As a request to create it would give them: where it runs is the server's choice.
        options = agent.options | {"backend": self._arguments["backend"]}
        del options["device"]
        return {"options": options, "stored": agent.stored, "updates": agent.updates}

    def transitions(self, fields: Fields) -> Result:
        body = check(schemas.Transitions, fields)
        if body.env_ids is not None and body.env_ids.size:
            require_finite("env_ids", body.env_ids)
            envs = int(body.env_ids.max()) + 1
            self._limits.require("max_envs", envs, "env_ids", "Number them from 0.")
        self.changed = agent_changes.before_add(self._agent)
        self._agent.add(**vars(body))
        return {"stored": self._agent.stored}

    def update(self, fields: Fields) -> Result:
        body = check(schemas.Update, fields)
        self._limits.require("max_steps", body.steps, "steps", "Send several requests.")
        self.changed = functools.partial(agent_changes.after_update, self._agent)
        return self._agent.update(**vars(body))

    def act(self, fields: Fields, reply_limit: str) -> Result:
        body = check(schemas.Act, fields)
        size = 8 * self._agent.action_dim * (body.obs.size // self._agent.obs_dim)
        self._limits.require(reply_limit, size, "obs", "Split the batch.")
        if not body.deterministic:
            self.changed = functools.partial(agent_changes.after_act, self._agent)
        return {"action": self._agent.act(body.obs, body.deterministic)}

    def grad(self, fields: Fields) -> Result:
        options = gradients.sac_options(self._arguments, self._limits)
        body = check(schemas.BatchGrad, fields)
        return gradients.of_sac(self._agent, options, body, self._limits)

    def get_state(self, fields: Fields) -> Result:
        return self._agent.state_dict()

    def put_state(self, fields: Fields) -> Result:
        self.changed = functools.partial(agent_changes.after_update, self._agent)
        self._agent.load_state_dict(check(schemas.State, fields).root)
        return None


class Tables:
    OPERATIONS = frozenset({"train", "grad", "get_state", "put_state"})

    @staticmethod
    def resolved(arguments: Fields, limits: Limits) -> Fields:
        return arguments

    @staticmethod
    def size(arguments: Fields, limits: Limits) -> int:
        options = check_options(*(arguments[x] for x in ("vocab", "dim", "optimizer", "dtype")))
        arrays = 2 * (1 + len(SLOTS[options.optimizer]))
        return arrays * options.vocab * options.dim * np.dtype(options.dtype).itemsize

    def __init__(
        self, arguments: Fields, limits: Limits, placement: Placement, saved: Saved | None = None
    ) -> None:
        self._placement = placement.unless(arguments["backend"])
        where = self._placement._asdict()
        if saved is None:
            self._model = Embedding(**{**arguments, **where})
        else:
            self._model = table_changes.restore({**saved.options, **where}, saved.arrays)
        self._limits, self._arguments = limits, arguments
        self.changed: Callable[[], dict[str, Array]] | None = None

    def everything(self) -> Saved:
        options, arrays = table_changes.everything(self._model)
        return Saved(options | {"threads": self._arguments["threads"]}, arrays)

    def apply(self, changes: Mapping[str, Array]) -> None:
        table_changes.apply(self._model, changes)

    def describe(self) -> dict[str, Any]:
        return {"options": self._arguments, "steps": self._model.steps}

    def train(self, fields: Fields) -> Result:
        body, model = check(schemas.Pairs, fields), self._model
        if body.center_ids.ndim == 2:
            steps, batch = body.center_ids.shape
            self._limits.require("max_steps", steps, "center_ids", "Send several requests.")
            gradients.require_pairs(batch, table_changes.tables(model)[0], self._limits)
        self.changed = lambda: table_changes.after_train(model, body.center_ids, body.context_ids)
        return {"loss": model.train(**vars(body))}

    def grad(self, fields: Fields) -> Result:
        body = check(schemas.PairsGrad, fields)
        center, context = table_changes.tables(self._model)
        if not body.sparse:
            self._limits.require("max_body_bytes", 2 * center.nbytes, "sparse", "Set it.")
        return gradients.of_embedding(center, context, body, self._limits, self._placement)

    def get_state(self, fields: Fields) -> Result:
        return self._tables()

    def put_state(self, fields: Fields) -> Result:
        given, tables = check(schemas.State, fields).root, self._tables()
        if given.keys() != tables.keys():
            raise InputError(f"state has the keys {sorted(given)}, not center and context.")
        # Both are checked before either is written.
        for name, table in tables.items():
            if (shape := given[name].shape) != table.shape:
                raise InputError(f"{name} has shape {shape}, but it must be {table.shape}.")
            require_finite(name, as_floats(name, given[name], table.dtype))
        self.changed = self._tables
        self._model.center, self._model.context = given["center"], given["context"]
        return None

    def _tables(self) -> dict[str, Array]:
        return {"center": self._model.center, "context": self._model.context}


KINDS: dict[str, type[Agent] | type[Tables]] = {"sac": Agent, "embedding": Tables}
