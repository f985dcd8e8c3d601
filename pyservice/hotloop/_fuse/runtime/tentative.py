"""Takes one step of a variant that has host calls or branches, and so may turn out not to fit."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from hotloop._bridge import Failure
from hotloop._fuse import tree
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.script import CONTAINERS, Tape
from hotloop._fuse.host.snapshots import put_in_order
from hotloop._fuse.runtime import alias_checks
from hotloop._fuse.runtime.fast_path import FastPath
from hotloop._fuse.runtime.invocation import Invocation
from hotloop._fuse.runtime.matching import Match
from hotloop._fuse.runtime.variant import Variant
from hotloop._interrupts import deferring_ctrl_c
from hotloop._lock import to_completion


def take_tentative(
    variant: Variant,
    leaves: list[Any],
    match: Match,
    tape: Tape,
    containers: Sequence[object],
    path: FastPath | None = None,
) -> tree.Flat | Failure | None:
    """Return the result, or `None` if the step needs another variant, of which `tape` tells.

    `path` is the variant's fast path, if that is what found the `match`.
    """
    interface, numbers = variant.interface, match.numbers
    if (reason := variant.replay.before(numbers, tape)) is not None:
        tape.reject(variant, reason)
        return None
    invocation, results = None, None
    with torch_function_off():
        leaves = [*leaves, *[x.read(numbers) for x in interface.host_tensors]]
        if path is not None:
            path.prepare(leaves)
            results = path.take and path.take(leaves, numbers)
        if results is None:
            invocation = Invocation(variant, leaves, match, None)
            results = invocation.run()
        if isinstance(results, Failure):
            return None if took_other_branch(variant, results, tape) else results
        registers: Any = numbers[-1]
        registers[CONTAINERS] = containers
        if invocation is not None:
            if interface.aliases:
                alias_checks.remember(interface.aliases, leaves)
            for outcome in tape.calls if variant.writes_arguments else ():
                outcome.write_back()
            for key, made in interface.host_outputs.items():
                registers[key] = invocation.make(made)
    tape.calls.clear()  # the step stands now, whatever its last calls do
    variant.replay.after(numbers)
    put_in_order(interface.new_keys)
    return invocation.result() if invocation else tree.Flat(interface.result_spec, results or [])


def run_and_log(variant: Variant, invocation: Invocation) -> Failure | None:
    """Take the steps of a variant that `only_logs`, and then make the host calls of those done.

    The steps stand however the run ends, so Ctrl-C must not cost them their log.
    """
    has_begun = False

    def log() -> None:
        nonlocal has_begun
        with deferring_ctrl_c():
            if not has_begun:
                has_begun = True
                _log_steps(variant, invocation, variant.runner.done)

    variant.runner.reset()
    try:
        with torch_function_off():
            return invocation.run()
    finally:
        to_completion(log)


def _log_steps(variant: Variant, invocation: Invocation, done: int) -> None:
    outputs = {
        key: invocation.each_step(made, done)
        for key, made in variant.interface.host_outputs.items()
    }
    for step, numbers in enumerate(invocation.rows[:done]):
        registers: dict[Hashable, object] = {key: x[step] for key, x in outputs.items()}
        registers[CONTAINERS] = ()
        numbers.append(registers)
        variant.replay.after(numbers)
        put_in_order(variant.interface.new_keys)


def took_other_branch(variant: Variant, failure: Failure, tape: Tape) -> bool:
    """Whether the check that failed is a branch's. If so, `tape` learns how the step goes."""
    for at, branch in enumerate(variant.interface.branches):
        if branch.message == failure.message:
            tape.branches = (*variant.outcomes[:at], not branch.outcome)
            tape.reject(variant, f"a branch on a tensor went the other way ({branch.place})")
            return True
    return False
