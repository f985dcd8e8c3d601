"""Turns a `Capture` into a `BoundStep`: a finished graph, and how each call connects to it.

The capture holds every operation, but not what they are for. This stage decides which storages are
state that the program updates in place, which values are its outputs, and what a call must check
first. The hard case is a location where the step stores a new tensor, such as `.grad` or
`self.hidden` (`slots`, `slot_binder`). `counters` has the numbers that it sets.
`bind.bind` is the way in.
"""

from hotloop._fuse.binding.bind import bind
from hotloop._fuse.binding.result import BoundStep

__all__ = ["BoundStep", "bind"]
