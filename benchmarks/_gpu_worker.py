"""One workload of `gpu.py`, in a process of its own, since a fault on a GPU ends its process's use.

It compiles and checks each contender, says that it is ready, and waits to be told how many seconds
it may spend on timing. Each event is a line of JSON, appended to a file that `gpu.py` follows.
"""

import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks._measure import Contender, microseconds_per_step, on_host, require_close
from benchmarks._setup import Setup
from benchmarks._workloads import WORKLOADS

_SETTLE_SECONDS = 0.02
_REFERENCE = "torch eager"


class _Race:
    """A workload's contenders. One that fails is reported, and drops out."""

    def __init__(self, contenders: dict[str, Contender], events: Path) -> None:
        self.contenders, self._events = contenders, events

    def tell(self, **event: object) -> None:
        with self._events.open("a") as file:
            print(json.dumps(event), file=file)

    def attempt(self, name: str, work: Callable[[Contender], object]) -> None:
        try:
            work(self.contenders[name])
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            self.tell(contender=name, failure=f"{type(error).__name__}: {error}")
            del self.contenders[name]

    def check(self) -> None:
        """Compare each with eager torch, or if that fails with the next that doesn't."""
        expected = []

        def check(contender: Contender) -> None:
            answer = list(map(on_host, contender.answer()))
            expected[:] = expected or answer
            require_close(_REFERENCE, answer, expected)
            contender.run()

        for name in sorted(self.contenders, key=lambda name: name != _REFERENCE):
            self.attempt(name, check)
            if name in self.contenders:
                self.tell(contender=name, agrees=True)

    def time(self, rounds: int, seconds: float) -> None:
        end, times = time.monotonic() + seconds, {name: [] for name in self.contenders}
        for index in range(rounds):
            began = time.monotonic()
            for name in list(self.contenders):
                self.attempt(name, lambda x, own=times[name]: own.append(_once(x)))
            if 2 * time.monotonic() - began > end and index:
                break
        self.tell(microseconds={name: times[name] for name in self.contenders})


def _once(contender: Contender) -> float:
    return microseconds_per_step({"": contender}, 1, _SETTLE_SECONDS, warm_up=False)[""][0]


def main(workload: str, device: str, rounds: str, events: str) -> None:
    setup = Setup(device, native=False)
    setup.configure()
    race = _Race(dict(WORKLOADS[workload].build(setup)), Path(events))
    race.check()
    race.tell(ready=True)
    if int(rounds):
        race.time(int(rounds), float(input()))


if __name__ == "__main__":
    main(*sys.argv[1:])
