"""Takes the steps of a run one by one, on fast paths, where its variants keep changing.

A branch on a counter, such as a delayed actor's, gives each variant only a step or two at a time.
Setting up a run of the engine for so few would cost more than the steps do.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch

from hotloop._bridge import Failure
from hotloop._fuse import tree
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.numbers import dtype_for
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.runtime.alias_checks import require_unchanged, uses_copies
from hotloop._fuse.runtime.fast_path import FastPath
from hotloop._fuse.runtime.lookahead import Columns
from hotloop._fuse.runtime.variant import Variant


def can_take_turns(
    path: FastPath, other: Variant, given: Sequence[object], sources: Sequence[object]
) -> bool:
    """Whether its results stack with `other`'s, and it can't change what the batches come from."""
    variant = path.variant
    return (
        path.take is not None
        and not variant.is_tentative
        and _result_form(variant) == _result_form(other)
        and not uses_copies(variant)
        and not _stores_in(variant, given)
        and not any(map(variant.changes, sources))
    )


def _stores_in(variant: Variant, containers: Sequence[object]) -> bool:
    try:
        require_unchanged(variant, containers)
    except RefusalError:  # the general way raises it, if a step needs this variant
        return True
    return False


def _result_form(variant: Variant) -> object:
    return variant.interface.result_spec, [x.describe() for x in variant.interface.results]


def take_turns(
    paths: list[FastPath], stacked: list[Any], columns: Columns, steps: int, patience: int
) -> tuple[list[list[Any]], Variant | Failure | None]:
    """Take up to `steps` steps, until none fits or one variant has taken `patience` in a row.

    Returns the leaves of each one's result, with the last one's variant or the failed check.
    """
    with torch_function_off():
        each: list[Any] = [
            x[:steps].unbind() if isinstance(x, torch.Tensor) else repeat(x) for x in stacked
        ]
    for index, column in columns.values.items():
        each[index] = column[columns.start : columns.start + steps]
    rows: list[list[Any]] = []
    last, streak = None, 0
    for leaves in zip(*each, strict=False) if each else repeat(()):
        for path in paths:
            if (numbers := path.match(leaves)) is not None:
                break
        else:
            break
        if (results := path.take(leaves, numbers)) is None:  # type: ignore[misc]
            break
        if isinstance(results, Failure):
            return rows, results
        rows.append(results)
        last, streak = path.variant, streak + 1 if path.variant is last else 1
        if streak == patience or len(rows) == steps:
            break
    return rows, last


def stack_results(variant: Variant, rows: list[list[Any]]) -> tree.Flat:
    """Give the results of single steps the form that `Invocation` gives those of a run."""
    interface, leaves = variant.interface, list[tree.Leaf]()
    with torch_function_off():
        for made, column in zip(interface.results, zip(*rows, strict=True), strict=True):
            if made.number is None:
                leaves.append(torch.stack(column))
            else:
                dtype = dtype_for(made.number)
                dtype = interface.float_dtype if dtype.is_floating_point else dtype
                leaves.append(torch.tensor(column, dtype=dtype, device="cpu"))
    return tree.Flat(interface.result_spec, leaves)
