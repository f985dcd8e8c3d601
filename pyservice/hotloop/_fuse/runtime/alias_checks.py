"""Refuses a step that could tell a stored copy from the alias that eager torch would have stored.

After `self.previous = x`, refilling `x` changes eager's `self.previous` too. A program can't follow
that, so such copies are remembered, and each later call, of any fused function, checks them.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hotloop._fuse import tree
from hotloop._fuse.binding.aliases import AliasPairs, Holder
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.runtime.matching import Match
from hotloop._fuse.runtime.variant import Variant

# Only a log of stored tensors keeps more alive, and no step reads those.
_MOST_COPIES = 256


class _Copy(NamedTuple):
    """It is remembered as long as the `copy` lives. `before` is what the `original` then held."""

    copy: Callable[[], torch.Tensor | None]
    original: Callable[[], torch.Tensor | None]
    before: torch.Tensor
    holder: Holder
    other: Holder


_copies: dict[int, _Copy] = {}
_numbers = itertools.count()


def remember(pairs: AliasPairs, arguments: list[tree.Leaf]) -> None:
    """Note the copies that a call has left. `arguments` are its last step's."""
    for holder, other in pairs:
        remember_pair(holder, other, holder.tensor(arguments), other.tensor(arguments))


def remember_pair(
    holder: Holder, other: Holder, copy: torch.Tensor, original: torch.Tensor
) -> None:
    """Note that `holder` has a `copy` of the `original` in `other`."""
    number, known = next(_numbers), _copies
    # Two copies must not keep each other alive.
    kept = weakref.ref(original) if other.slot is not None else lambda: original
    watched = weakref.ref(copy, lambda _: known.pop(number, None))
    _copies[number] = _Copy(watched, kept, original.clone(), holder, other)
    for oldest in list(_copies)[:-_MOST_COPIES] if len(_copies) > _MOST_COPIES else ():
        _copies.pop(oldest, None)


def uses_copies(variant: Variant) -> bool:
    """If not, and the program reads no slot, `require_harmless` has nothing to refuse."""
    # A copy is made in new memory, so one that is yet to come can't be among the variant's own.
    if variant.may_use_copies:
        with torch_function_off():
            copies = [each.copy() for each in list(_copies.values())]
            variant.may_use_copies = any(
                x is not None and variant.static.overlap(x) for x in copies
            )
    return variant.may_use_copies


def require_harmless(variant: Variant, match: Match) -> None:
    """Refuse a step that writes a copy, or reads one whose original has changed or will."""
    if not (_copies and (match.held or uses_copies(variant))):
        return
    read = {id(leaves[index]) for slot, leaves in match.held for index in slot.ports}
    written = {id(leaves[index]) for slot, leaves in match.held for index in slot.written}

    def writes(tensor: torch.Tensor) -> bool:
        return id(tensor) in written or variant.written.overlap(tensor)

    for each in list(_copies.values()):
        copy, original = each.copy(), each.original()
        if copy is None or original is None:
            continue
        is_read = id(copy) in read or variant.static.overlap(copy)  # as is all that it writes
        if is_read and (writes(copy) or writes(original) or not _equal(original, each.before)):
            raise RefusalError(
                f"uses {each.holder.name}, which a fused step made share memory with "
                f"{each.other.name}, and one of the two is changed in place",
                "Store a clone(), and assign it anew before the next call.",
            )


def require_unchanged(variant: Variant, containers: Sequence[object]) -> None:
    """Refuse a step that stores, under another name, in a container of which it is given a copy."""
    for container in containers if variant.stores else ():
        if type(container) in (tuple, list, dict) and id(container) not in variant.stores:
            continue  # it has no attributes
        attributes = getattr(container, "__dict__", {})
        # A TensorDict keeps its items in a dict among its attributes.
        for each in (container, attributes, *(x for x in attributes.values() if type(x) is dict)):
            if id(each) in variant.stores:
                refusal = RefusalError(
                    f"changes `{variant.stores[id(each)].path}`, in a {type(container).__name__} "
                    "that it is also given as an argument",
                    "Read it under the name by which the step changes it, and drop the argument.",
                )
                refusal.allows_fallback = True
                raise refusal


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or torch.equal(a.nan_to_num(), b.nan_to_num()))
