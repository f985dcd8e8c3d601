"""The arrays of an `Embedding` that a call changed, for the service's journal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop._arrays import Array
from hotloop._backend import Stored, on_host
from hotloop._embedding._model import Embedding


def everything(model: Embedding) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the model's options and its whole state, as `restore` takes them."""
    return model._saved_options(), on_host(model._state)


def restore(options: Mapping[str, Any], arrays: Mapping[str, Array]) -> Embedding:
    """Make a model from what `everything` returned."""
    model = Embedding.__new__(Embedding)
    model._place(options.get("backend", "auto"), options.get("device"))
    model._restore(options, arrays, options.get("threads"))
    return model


def tables(model: Embedding) -> tuple[Stored, Stored]:
    """Return `center` and `context` on their device, without copying them."""
    return model._state["center"], model._state["context"]


def after_train(model: Embedding, center_ids: Array, context_ids: Array) -> dict[str, Array]:
    """Return the rows of the tables and of the optimiser's state that these valid ids name."""
    given = {"center.places": center_ids, "context.places": context_ids}
    changes = {name: np.unique(ids).astype(np.int64) for name, ids in given.items()}
    for name, array in model._state.items():
        changes[name] = array[changes[_places(name)]] if array.ndim else np.asarray(array)
    return changes


def apply(model: Embedding, changes: Mapping[str, Array]) -> None:
    """Write what `after_train` returned into a model that is in the state from before it."""
    for name, array in model._state.items():
        if name in changes:
            array[changes.get(_places(name), ...) if array.ndim else ...] = changes[name]


def _places(name: str) -> str:
    return name.partition(".")[0] + ".places"
