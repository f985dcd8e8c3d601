"""Where a step's time goes, by operation."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from hotloop._arrays import aligned_zeros
from hotloop._bridge import NativeCall
from hotloop._errors import HotloopError, InputError
from hotloop._memory import require_memory
from hotloop._settings import whole

MAX_STEPS = 10_000
_SHOWN = 15


class Operation(NamedTuple):
    """The calls of one kernel at one size. Times are per step, and add up over threads."""

    kind: str
    detail: str
    calls: int
    microseconds: float


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of each operation of a step, as `profile()` returns it. It prints as a table.

    Attributes:
        operations: Each kernel's typical time per step, the costliest first.
        microseconds: The mean time of a step. Timing adds a little to it, and so does any pause of
            the process, which the typical times leave out.
        threads: Each thread's busy microseconds per step. For the rest of the step it waits.
        steps: How many steps were timed.
        failure: The run-time check that ended the steps early, if one did.

    Example:
        >>> profile = hotloop.Embedding(vocab=10, dim=4).profile([[0, 1]], [[2, 3]], [[1, 0]])
        >>> costliest = profile.operations[0]
    """

    operations: tuple[Operation, ...]
    microseconds: float
    threads: tuple[float, ...]
    steps: int
    failure: str | None = None

    def by_kind(self) -> dict[str, float]:
        """Return the microseconds per step in products, elementwise chains, copies and so on.

        Example:
            >>> costliest.kind in profile.by_kind()
            True
        """
        totals: defaultdict[str, float] = defaultdict(float)
        for operation in self.operations:
            totals[operation.kind] += operation.microseconds
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))

    def __repr__(self) -> str:
        total = sum(self.threads) or 1.0
        rows = list(self.operations[:_SHOWN])
        if rest := self.operations[_SHOWN:]:
            calls, time = sum(x.calls for x in rest), sum(x.microseconds for x in rest)
            rows.append(Operation("the rest", f"{len(rest)} more, in .operations", calls, time))
        busy = " + ".join(f"{time:,.1f}" for time in self.threads)
        mean = f"{self.microseconds:,.1f} µs a step (mean of {self.steps})"
        return "\n".join(
            [
                f"{mean}; threads typically busy {busy} µs",
                *([f"The next step failed: {self.failure}"] if self.failure else []),
                ", ".join(f"{kind} {time / total:.0%}" for kind, time in self.by_kind().items()),
                f"{'µs':>9} {'share':>6} {'calls':>6}  operation",
                *(
                    f"{time:9,.2f} {time / total:6.1%} {calls:6}  {kind:12} {detail[:60]}".rstrip()
                    for kind, detail, calls, time in rows
                ),
            ]
        )


def check_steps(steps: object) -> int:
    return whole("steps", steps, 1, MAX_STEPS)


def require_native(backend: str) -> None:
    if backend != "native":
        raise InputError(
            f"profile() times the native engine's operations, but this runs on {backend}. "
            'Use backend="native" to profile it.'
        )


def profile(call: object, steps: int) -> Profile:
    """Time up to `steps` steps of a bound call, on copies of what they would write."""
    assert isinstance(call, NativeCall)
    program, arrays = call.program, call.arrays()
    written = [name for name, port in program.ports.items() if port.role not in ("hyper", "data")]
    size = sum(arrays[name].nbytes for name in written)
    require_memory(size, "The copy of the state that profile() works on", "Profile a smaller one.")
    for name in written:
        original, arrays[name] = arrays[name], aligned_zeros(arrays[name].shape, arrays[name].dtype)
        arrays[name][...] = original
    reply = program.bind(arrays).profile(steps)
    failure = program.checks[reply["failed"] - 1] if reply["failed"] else None
    if reply["steps"] == 0:
        raise HotloopError(f"No step could be timed: {failure}.")

    times: defaultdict[tuple[str, str], float] = defaultdict(float)
    threads = [0.0] * max(reply["threads"], default=1)
    keys = list(zip(reply["operations"], reply["details"], strict=True))
    for key, thread, nanoseconds in zip(keys, reply["threads"], reply["nanoseconds"], strict=True):
        times[key] += nanoseconds / 1e3
        threads[thread - 1] += nanoseconds / 1e3
    operations = [Operation(*key, calls, times[key]) for key, calls in Counter(keys).items()]
    operations.sort(key=lambda operation: -operation.microseconds)
    step = reply["seconds"] / reply["steps"] * 1e6
    return Profile(tuple(operations), step, tuple(threads), reply["steps"], failure)
