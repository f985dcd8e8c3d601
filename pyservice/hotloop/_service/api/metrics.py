"""Prometheus metrics. Labels are operations, never paths, so there is a fixed number of series."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import resource
import sys
from collections import Counter, defaultdict
from pathlib import Path

_BOUNDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)

_STATM = Path("/proc/self/statm")


def _memory() -> dict[str, int]:
    """Return the process's peak memory, and its present memory where the system tells that."""
    unit = 1 if sys.platform == "darwin" else 1024
    gauges = {
        "hotloop_peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    }
    # Prometheus's own client also leaves this one out where there is no /proc, as on macOS.
    with contextlib.suppress(OSError):
        pages = int(_STATM.read_text().split()[1])
        gauges["process_resident_memory_bytes"] = pages * resource.getpagesize()
    return gauges


class Metrics:
    """Counts of replies by status, and a histogram of their times, for each operation."""

    def __init__(self) -> None:
        self._requests: Counter[tuple[str, int]] = Counter()
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BOUNDS) + 1))
        self._seconds: dict[str, float] = defaultdict(float)

    def count(self, operation: str, status: int, seconds: float) -> None:
        """Record one reply."""
        self._requests[operation, status] += 1
        self._buckets[operation][bisect.bisect_left(_BOUNDS, seconds)] += 1
        self._seconds[operation] += seconds

    def text(self, gauges: dict[str, int]) -> str:
        """Return the counts and `gauges` in Prometheus's text format."""
        lines = ["# TYPE hotloop_requests_total counter"]
        for (operation, status), n in self._requests.items():
            lines.append(f'hotloop_requests_total{{operation="{operation}",status="{status}"}} {n}')
        lines.append("# TYPE hotloop_request_seconds histogram")
        for operation, counts in self._buckets.items():
            label = f'operation="{operation}"'
            for bound, n in zip((*_BOUNDS, "+Inf"), itertools.accumulate(counts), strict=True):
                lines.append(f'hotloop_request_seconds_bucket{{{label},le="{bound}"}} {n}')
            lines.append(f"hotloop_request_seconds_sum{{{label}}} {self._seconds[operation]}")
            lines.append(f"hotloop_request_seconds_count{{{label}}} {sum(counts)}")
        for name, value in (gauges | _memory()).items():
            lines += [f"# TYPE {name} gauge", f"{name} {value}"]
        return "\n".join(lines) + "\n"
