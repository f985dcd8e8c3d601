"""A served SAC agent."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop import SAC
from hotloop._arrays import Array, padded_size, require_finite
from hotloop._backend import Placement
from hotloop._errors import InputError, InputTypeError
from hotloop._sac import changes
from hotloop._sac.given import as_indices, as_noise
from hotloop._sac.policy import _MOST_ROWS
from hotloop._service.api import schemas
from hotloop._service.codec.bodies import check
from hotloop._service.messages import JSON, ApiError
from hotloop._service.models import gradients, sizes
from hotloop._service.models.job import Job
from hotloop._service.models.kind import BuiltInModel, Fields, Result, merged_options, require_known
from hotloop._service.settings import Limits
from hotloop._service.storage.checkpoints import Checkpoint

_NUMBERS = ("actor_lr", "critic_lr", "alpha_lr", "gamma", "tau", "target_entropy")
_SETTINGS = ("lr", *_NUMBERS, "alpha")  # "lr" is first, so that a rate of its own overrides it.


class ServedSAC(BuiltInModel):
    """The routes of a `hotloop.SAC`."""

    OPERATIONS = frozenset({"transitions", "update", "act", "grad", "get_state", "put_state"})
    FILE_KIND = "SAC"

    def __init__(
        self, arguments: Fields, limits: Limits, placement: Placement, saved: Checkpoint | None
    ) -> None:
        where = placement.unless(arguments["backend"])._asdict()
        if saved is None:
            self._agent = SAC(**{**arguments, **where})
        else:
            self._agent = changes.restore({**saved.options, **where}, saved.arrays)
        self._arguments, self._options = arguments, self._agent._learner.options
        self._itemsize = np.dtype(self._options.dtype).itemsize

    @staticmethod
    def canonical(arguments: Fields, limits: Limits) -> Fields:
        names = ("actor_lr", "critic_lr", "alpha_lr")
        rates = {x: arguments["lr"] if arguments[x] is None else arguments[x] for x in names}
        decay = {"weight_decay": arguments["weight_decay"]}
        return vars(sizes.sac_options(arguments, limits)) | rates | decay

    @staticmethod
    def checked_size(arguments: Fields, limits: Limits) -> int:
        return sizes.checked_sac_bytes(arguments, limits)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(*changes.everything(self._agent))

    def restore(self, saved: Checkpoint) -> None:
        free = (*_NUMBERS, "alpha", "seed")
        options = merged_options(self.exported().options, saved.options, free)
        self._agent = changes.restore(self._agent.options | options, saved.arrays)

    def apply(self, arrays: Mapping[str, Array], /) -> None:
        changes.apply(self._agent, arrays)

    def configure(self, settings: Fields) -> Mapping[str, Array]:
        require_known(settings, _SETTINGS, "a setting that can be changed")
        before = changes.after_configure(self._agent)
        for name in (x for x in _SETTINGS if x in settings):
            try:
                setattr(self._agent, name, settings[name])
            except (InputError, InputTypeError) as error:
                changes.apply(self._agent, before)
                raise ApiError(422, "invalid", str(error), name) from error
        return changes.after_configure(self._agent)

    def options(self) -> Fields:
        # Where the agent runs is the server's choice, so a request could not give it.
        options = self._agent.options | {"backend": self._arguments["backend"]}
        del options["device"]
        return options

    def status(self) -> dict[str, Any]:
        agent = self._agent
        with np.errstate(over="ignore"):
            settings = {name: min(getattr(agent, name), sys.float_info.max) for name in _SETTINGS}
        return {"stored": agent.stored, "updates": agent.updates, "settings": settings}

    def state_bytes(self) -> int:
        return sizes.weight_bytes(self._options)

    def transitions(self, fields: Fields, job: Job) -> Result:
        body = check(schemas.Transitions, fields)
        if body.env_ids is not None and body.env_ids.size:
            require_finite("env_ids", body.env_ids)
            envs = int(body.env_ids.max()) + 1
            job.limits.require("max_envs", envs, "env_ids", "Number them from 0.")
        # The rows are packed once for the buffer, and gathered once for the journal.
        numbers = body.obs.size + body.action.size + body.next_obs.size + 2 * body.reward.size
        job.reserve_work(2 * numbers * self._itemsize, "obs")
        self.changed = changes.before_add(self._agent)
        self._agent.add(**vars(body))
        return {"stored": self._agent.stored}

    def update(self, fields: Fields, job: Job) -> Result:
        body, agent, options = check(schemas.Update, fields), self._agent, self._options
        job.limits.require("max_steps", body.steps, "steps", "Send several requests.")
        job.report(0, body.steps)
        job.reserve_reply(3 * body.steps * self._itemsize)
        # Every step's input is checked first, so that a fault in a late one changes nothing.
        given: dict[str, Array] = {}
        if body.indices is not None and (agent.stored or not body.steps):
            job.reserve_work(8 * body.indices.size, "indices")
            given["indices"] = as_indices(body.indices, body.steps, options, agent.stored)
        if body.noise is not None:
            job.reserve_work(self._itemsize * body.noise.size, "noise")
            leading = (body.steps, 2, options.batch_size)
            given["noise"] = as_noise(body.noise, leading, "steps, 2, batch_size", options)

        def run(start: int, end: int) -> dict[str, Array]:
            return agent.update(end - start, **{name: x[start:end] for name, x in given.items()})

        before = agent.updates
        self.changed = lambda: changes.after_update(agent) if agent.updates > before else {}
        runs = job.run_steps(body.steps, run)
        return {name: np.concatenate([x[name] for x in runs]) for name in runs[0]}

    def act(self, fields: Fields, job: Job) -> Result:
        body, options = check(schemas.Act, fields), self._options
        rows = body.obs.size // options.obs_dim
        limit = "max_json_bytes" if job.request.accept == JSON else "max_body_bytes"
        job.limits.require(limit, 8 * rows * options.action_dim, "obs", "Split the batch.")
        if rows > 1:
            padded = padded_size(min(rows, _MOST_ROWS))
            units = options.obs_dim + sum(options.actor_hidden) + 4 * options.action_dim
            job.reserve_work((padded * units + body.obs.size) * self._itemsize, "obs")
            job.reserve_reply(rows * options.action_dim * self._itemsize)
        if not body.deterministic:
            self.changed, job.only_drew = functools.partial(changes.after_act, self._agent), True
        return {"action": self._agent.act(body.obs, body.deterministic)}

    def grad(self, fields: Fields, job: Job) -> Result:
        body = check(schemas.BatchGrad, fields)
        gradients.reserve_for_sac(self._options, body, job)
        return gradients.of_sac(self._agent, body)

    def get_state(self, fields: Fields, job: Job) -> Result:
        job.require_short_json(size := self.state_bytes())
        job.reserve_reply(size)
        job.reservation.working.add(size)  # for the copy that the reply is made from
        return self._agent.state_dict()

    def put_state(self, fields: Fields, job: Job) -> Result:
        state = check(schemas.State, fields).root
        job.reserve_work(gradients.converted_bytes(state.values(), self._options.dtype), "body")
        self.changed = functools.partial(changes.after_update, self._agent)
        self._agent.load_state_dict(state)
        return None
