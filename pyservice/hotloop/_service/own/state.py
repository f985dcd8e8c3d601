"""An object's whole state as named arrays, and back.

Its Python values are JSON in the array `VALUES`, by path. Only those that differ from what the
factory made are there. So a constant that the operator edits takes effect at the next start, while
a counter, or a setting that a client changed, keeps its stored value.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hotloop._arrays import Array
from hotloop._service.models.kind import MisfitError
from hotloop._service.own import trees
from hotloop._service.own.places import Place, Survey
from hotloop._service.own.shadow import same
from hotloop._service.own.trees import Live, Tree

VALUES = "#values"
_OWNER = "#class"


class Reading(NamedTuple):
    """The state at one moment."""

    trees: dict[str, Tree]  # by the path of their place
    live: dict[str, Live]  # by name
    places: dict[str, Place]  # of each of those arrays


class ObjectState:
    """Reads and writes the state of the object that `survey` describes."""

    def __init__(self, survey: Survey) -> None:
        self.places = {place.path: place for place in survey.places}
        self._first = self.read().trees
        # As text, since 1 == 1.0 == True and NaN != NaN.
        self._first_texts = {path: repr(tree) for path, tree in self._first.items()}

    def read(self) -> Reading:
        """Return the state, with the model's own arrays."""
        reading = Reading({}, {}, {})
        for path, place in self.places.items():
            before, value = len(reading.live), place.get()
            if place.role in ("optimiser", "scheduler"):
                value = {**value, _OWNER: type(place.owner).__name__}
            reading.trees[path] = trees.encode(value, path, reading.live)
            if len(reading.live) > before:
                names = (name for name, _, _ in trees.references(reading.trees[path]))
                reading.places.update(dict.fromkeys(names, place))
        return reading

    def values(self, reading: Reading) -> Array:
        """Return the array `VALUES`."""
        first = self._first_texts
        changed = {path: x for path, x in reading.trees.items() if repr(x) != first[path]}
        return np.frombuffer(json.dumps(changed, separators=(",", ":")).encode(), np.uint8)

    def arrays(self, reading: Reading) -> dict[str, Array]:
        """Return the whole state. Its arrays may be the model's own."""
        arrays = {name: trees.on_host(x) for name, x in reading.live.items()}
        return arrays | {VALUES: self.values(reading)}

    def write(self, arrays: Mapping[str, Array]) -> None:
        """Give the object a state that fits it.

        Arrays are filled in place where they can be, since a new tensor costs a new recording.
        """
        wanted, now = self._first | json.loads(arrays[VALUES].tobytes()), self.read()
        for path, place in self.places.items():
            is_copy = place.role in ("custom", "generator")
            if place.put is None or (not is_copy and repr(wanted[path]) == repr(now.trees[path])):
                for name, _, _ in trees.references(wanted[path]):
                    if not same(trees.on_host(now.live[name]), arrays[name]):
                        trees.fill(now.live[name], arrays[name])
            else:
                _put(place, wanted[path], arrays)
        # Two attributes may have begun as one tensor, which steps then replaced by two.
        now = self.read()
        for name, place in now.places.items():
            is_loose = place.role == "value" and place.put is not None
            if (
                is_loose
                and name in arrays
                and not same(trees.on_host(now.live[name]), arrays[name])
            ):
                _put(place, wanted[place.path], arrays)

    def require_fit(self, arrays: Mapping[str, Array]) -> None:
        """Raise a `MisfitError` unless `write` can give the object this state."""
        try:
            self._require_fit(arrays)
        except MisfitError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise MisfitError("Its Python values are malformed.") from error

    def _require_fit(self, arrays: Mapping[str, Array]) -> None:
        stored, used = json.loads(arrays[VALUES].tobytes()), {VALUES}
        for path in stored.keys() - self.places.keys():
            raise MisfitError(f"It has {path[:200] or 'a state_dict'}, which the code lacks.")
        for path, place in self.places.items():
            tree = stored.get(path, self._first[path])
            for name, dtype, shape in trees.references(tree):
                if (array := arrays.get(name)) is None:
                    raise MisfitError(f"It lacks {name[:200]}, which the code has.")
                held = "int16" if dtype == "bfloat16" else dtype
                if (array.dtype.name, array.shape) != (held, shape):
                    found, wanted = f"{array.dtype}{list(array.shape)}", f"{dtype}{list(shape)}"
                    raise MisfitError(f"Its {name[:200]} is {found}, and the code's {wanted}.")
                used.add(name)
            if path in stored:
                _require_like(place, tree, self._first[path])
        for name in sorted(x for x in arrays.keys() - used if not x.startswith("#")):
            raise MisfitError(f"It has {name[:200]}, which the code lacks.")


def _put(place: Place, tree: Tree, arrays: Mapping[str, Array]) -> None:
    assert place.put is not None
    present = place.get()
    value = trees.decode(tree, arrays, present)
    if place.role in ("optimiser", "scheduler"):
        # A scheduler would make an attribute of any other key, even over one of its methods.
        value = {key: value.get(key, x) for key, x in present.items()}
    place.put(value)


def _require_like(place: Place, tree: Tree, first: Tree) -> None:
    """Check a stored tree that differs from the `first`, which the factory's object gave."""
    path = place.path or "state_dict"
    if place.role in ("optimiser", "scheduler"):
        stored, own = dict(tree[1]), dict(first[1])
        if stored[_OWNER] != own[_OWNER]:
            raise MisfitError(
                f"Its {path} is {stored[_OWNER]!s:.80}, and the code's {own[_OWNER]}."
            )
        if place.role == "optimiser":
            _require_same_parameters(place, stored, own)
        else:
            _require_same_kinds(path, stored, own)
    elif place.role == "custom":
        # Its own `load_state_dict` has the last word, but may copy a wrong shape by broadcasting.
        shapes = {name: shape for name, _, shape in trees.references(tree)}
        weights = place.owner.named_parameters() if hasattr(place.owner, "named_parameters") else ()
        for key, weight in weights:
            if shapes.get(name := trees.join(place.path, key), weight.shape) != weight.shape:
                raise MisfitError(f"Its {name} has another shape than {list(weight.shape)}.")
    elif place.put is None or (first is not None and tree is not None and _differ(tree, first)):
        raise MisfitError(f"Its {path} is of another type than the code's.")


def _differ(tree: Tree, other: Tree) -> bool:
    """Whether one of two values is text and the other is not, which no step would have done."""
    return isinstance(tree, str) != isinstance(other, str)


def _require_same_kinds(path: str, stored: Mapping[str, Tree], own: Mapping[str, Tree]) -> None:
    for key in stored.keys() & own.keys():
        if None not in (stored[key], own[key]) and _differ(stored[key], own[key]):
            raise MisfitError(f"Its {path}.{key} is of another type than the code's.")


def _require_same_parameters(place: Place, stored: Any, own: Any) -> None:
    path, groups = place.path, place.owner.param_groups
    stored_groups, own_groups = ([dict(x[1]) for x in y["param_groups"][1]] for y in (stored, own))
    if [x["params"] for x in stored_groups] != [x["params"] for x in own_groups]:
        raise MisfitError(f"Its {path} trains another number of parameters than the code's.")
    for old, new in zip(stored_groups, own_groups, strict=True):
        _require_same_kinds(path, old, new)
    parameters = [x for group in groups for x in group["params"]]
    for index, slots in stored["state"][1]:
        for name, _, shape in trees.references(slots):
            # A slot is a count, or has its parameter's shape, perhaps summed along some axes.
            full = tuple(parameters[index].shape)
            pairs = zip(shape, full, strict=False)
            if shape and (len(shape) != len(full) or any(a not in (1, b) for a, b in pairs)):
                raise MisfitError(f"Its {name[:200]} has shape {list(shape)}, not {list(full)}.")
