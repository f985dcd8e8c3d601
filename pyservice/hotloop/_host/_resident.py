"""The thread that starts Julia and then stays inside it.

Julia's collector waits for its first thread, so that thread must never idle in Python. Parked in
Julia it also runs the event loop, for calls from any other thread.
"""

import ctypes
import signal
import sys
import threading
from pathlib import Path

from .. import _toolchain
from .._errors import SetupError
from . import _faulthandler, _libjulia, _load, _settings, _signals
from ._host import Host
from ._plan import Plan

_PARK = """
try
    wait(Condition())
catch error
    error isa InterruptException ? "interrupted" : "woken"
end
"""


class Resident:
    def __init__(self, plan: Plan, depot: Path) -> None:
        self.thread = threading.Thread(target=self._live, name="hotloop-julia", daemon=True)
        self.library: ctypes.CDLL | None = None
        """libjulia, once Julia and HotLoop are up."""
        self._plan = plan
        # HotLoop's extension for PythonCall is compiled against the code in juliacall's depots.
        theirs = [None] if plan.name == "juliacall" else []
        self._script = _load.script([*_toolchain.depot_path(depot, plan.julia), *theirs])
        if theirs and not _toolchain.has_extension(depot, "HotLoopPythonCallExt"):
            _toolchain.announce("compiling HotLoop beside juliacall (once)")
        self._outcome: Host | Exception | None = None
        self._done = _signals.Latch()

    def wait(self) -> Host:
        """Start Julia if need be, and wait for it. After a `KeyboardInterrupt`, call this again."""
        self._done.wait(self._begin)
        if isinstance(self._outcome, Host):
            return self._outcome
        raise SetupError(
            f"{self._outcome}\n\nJulia can be started only once, so restart Python after mending "
            "this. `hotloop doctor` shows the set-up."
        ) from self._outcome

    def _begin(self) -> None:
        if self.thread.ident is None:
            self.thread.start()

    def _live(self) -> None:
        library = None
        try:
            _faulthandler.stand_down()
            with _settings.preserved(self._plan.variables), _signals.preserved():
                opened = _libjulia.load(self._plan.julia)
                self._plan.initialise(opened)
                library = opened
                reply = _libjulia.evaluate(library, self._script)
            self._outcome = self._host(_load.functions(reply))
            self.library = library
        except Exception as error:
            self._outcome = error
        self._done.set()
        while library is not None:
            # Linux gives a signal to Julia's listener in the rare case that the main thread can't
            # take it. macOS gives it to both.
            if _libjulia.evaluate(library, _PARK) == "interrupted" and sys.platform == "linux":
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _host(self, functions: dict[str, int]) -> Host:
        name, reason, julia = self._plan[:3]
        described = f"{julia.version} at {julia.executable} ({julia.origin})"
        return Host(name, reason, described, functions, _faulthandler.keep_down)
