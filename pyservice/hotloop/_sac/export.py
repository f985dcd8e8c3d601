"""An agent's programs, with its present state, as files for `hotloop.Exported`."""

from __future__ import annotations

import numpy as np

from hotloop._bridge import compile_program
from hotloop._checkpoint import StrPath
from hotloop._errors import InputError
from hotloop._sac.learner import Learner
from hotloop._sac.policy import Policy
from hotloop._sac.replay import Replay
from hotloop._xla.archive import export


def acting(path: StrPath, learner: Learner, policy: Policy, size: int, deterministic: bool) -> None:
    recipe = learner.options.actor_recipe()
    program = compile_program("sac_act", None, **recipe, size=size, deterministic=deterministic)
    export(path, program, policy.ports(), tf32=learner.options.tf32)


def updating(path: StrPath, learner: Learner, replay: Replay) -> None:
    if not replay.total:
        raise InputError("The replay buffer is empty. Call add() before exporting the update.")
    program = compile_program("sac_update", None, **learner.recipe(replay.capacity))
    ring = {
        "hyper.buffer": replay.rows,
        "hyper.oldest": np.array(replay.oldest, np.int64),
        "hyper.count": np.array(replay.count, np.int64),
    }
    export(path, program, learner.ports() | ring, tf32=learner.options.tf32)
