"""The arrays of an agent that a call changed, for the service's journal. `apply` replays them.

Results may be views of the agent's memory, so use them before its next call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hotloop._arrays import Array
from hotloop._backend import on_host
from hotloop._sac import snapshot
from hotloop._sac.agent import SAC
from hotloop._sac.layout import LOG_ALPHA


def everything(agent: SAC) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the agent's options and its whole state, as `restore` takes them."""
    return agent.options, snapshot.arrays_of(agent._learner, agent._policy, agent._replay)


def restore(options: Mapping[str, Any], arrays: Mapping[str, Array]) -> SAC:
    """Make an agent from what `everything` returned."""
    agent = SAC.__new__(SAC)
    agent._restore(options, arrays)
    return agent


def after_update(agent: SAC) -> dict[str, Array]:
    """Return the arrays that `update` changes."""
    return on_host(agent._learner.state())


def after_act(agent: SAC) -> dict[str, Array]:
    """Return the random counter, which is all that `act` changes."""
    return on_host({"rng.act": agent._policy.rng})


def after_configure(agent: SAC) -> dict[str, Array]:
    """Return copies of all that assigning a setting or `alpha` changes."""
    arrays = {f"settings.{name}": x for name, x in agent._learner.settings.items()}
    arrays |= on_host({f"params.{LOG_ALPHA}": agent._learner.params[LOG_ALPHA]})
    return {name: x.copy() for name, x in arrays.items()}


def before_add(agent: SAC) -> Callable[[], dict[str, Array]]:
    """Call before `add`. The result then gives the new rows, and older ones now linked to them."""
    replay = agent._replay
    first, ends = replay.total, replay.open_ends.copy()

    def changed() -> dict[str, Array]:
        added = np.arange(max(first, replay.total - replay.capacity), replay.total)
        continued = ends[(ends >= 0) & (ends != replay.open_ends[: len(ends)])]
        places = np.concatenate([continued, added]) % replay.capacity
        return {
            "replay.places": places,
            "replay.rows": replay.rows[places],
            "replay.total": np.array(replay.total, np.int64),
            "replay.open_ends": replay.open_ends,
        }

    return changed


def apply(agent: SAC, changes: Mapping[str, Array]) -> None:
    """Write recorded changes into an agent that is in the state from before them."""
    if "replay.places" in changes:
        replay = agent._replay
        replay.rows[changes["replay.places"]] = changes["replay.rows"]
        replay.total = int(changes["replay.total"])
        replay.open_ends = changes["replay.open_ends"].copy()
    else:
        state = snapshot.stored(agent._learner, agent._policy)
        state |= {f"settings.{name}": x for name, x in agent._learner.settings.items()}
        for name, array in changes.items():
            state[name][...] = array
