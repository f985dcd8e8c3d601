"""Running Julia inside this Python process.

A host is a way of embedding Julia. There are two: the juliacall package, which also lets the user
call Julia code from Python, and Julia's own C interface, libjulia, which needs no Julia packages.
A host only starts Julia and returns the addresses of HotLoop's C functions. Everything after that
is the same code under either.

| step | modules |
| --- | --- |
| start once for each process | `_start` |
| join a juliacall that the user imported | `_existing` |
| or else choose a host | `_choice`, which gets a `Launcher` from `_juliacall` or `_libjulia` |
| prepare juliacall's Julia environment | `_environment`, `_options`, `_preference`, `_failures` |
| start Julia and load HotLoop | `_julia_thread`, `_load` |
| undo what Julia changes in the process | `_signals`, `_faulthandler`, `_process_state`, `_exit` |
"""

from ._host import Host
from ._start import can_run, julia, start

__all__ = ["Host", "can_run", "julia", "start"]
