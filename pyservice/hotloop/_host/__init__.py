"""Julia inside this process.

A host only starts Julia and hands back the addresses of HotLoop's C functions. Everything after
that is the same code under either host.
"""

from ._host import Host
from ._start import julia, start

__all__ = ["Host", "julia", "start"]
