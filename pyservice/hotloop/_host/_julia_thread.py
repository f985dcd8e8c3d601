"""A background thread that starts Julia, and then sleeps inside it as Julia's main thread.

Julia's garbage collector waits for the main thread to reach a safepoint, which a thread that idles
in Python never does. So no Python thread of the user's may be the main one. Asleep in Julia, this
thread also runs Julia's event loop for calls from the other threads.
"""

import ctypes
import signal
import sys
import threading

from .. import _toolchain
from .._errors import SetupError
from . import _faulthandler, _libjulia, _load, _process_state, _signals
from ._host import Host
from ._late_juliacall import LateJuliacall
from ._launcher import Launcher

_SLEEP = """
try
    wait(Condition())
catch error
    error isa InterruptException ? "interrupted" : "woken"
end
"""


class JuliaThread:
    """Starts Julia as `launcher` says, and loads the HotLoop that is compiled in `depot`."""

    def __init__(self, launcher: Launcher, depot: _toolchain.Depot) -> None:
        self.thread = threading.Thread(target=self._run, name="hotloop-julia", daemon=True)
        self.library: ctypes.CDLL | None = None
        """libjulia, once Julia and HotLoop are up."""
        self._launcher = launcher
        # HotLoop's extension for PythonCall is compiled against the code in juliacall's depots.
        theirs = [None] if launcher.name == "juliacall" else []
        self._depots = _toolchain.depot_path(depot.folder, launcher.julia)
        self._script = _load.script([*self._depots, *theirs], quick=depot.is_quick)
        self._is_quick = depot.is_quick
        if theirs and not _toolchain.has_extension(depot.folder, "HotLoopPythonCallExt"):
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

    def _run(self) -> None:
        library = None
        try:
            _faulthandler.suspend()
            _signals.protect_julias()
            with _process_state.preserved(self._launcher.variables), _signals.preserved():
                opened = _libjulia.load(self._launcher.julia)
                self._launcher.initialise(opened)
                library = opened
                reply = _libjulia.evaluate(library, self._script)
            host = self._host(_load.functions(reply))
            if self._launcher.admits_juliacall:
                sys.meta_path.insert(0, LateJuliacall(host, self._depots))
            self._outcome, self.library = host, library
        except Exception as error:
            self._outcome = error
        self._done.set()
        while library is not None:
            # Linux gives a signal to Julia's listener in the rare case that the main thread can't
            # take it. macOS gives it to both.
            if _libjulia.evaluate(library, _SLEEP) == "interrupted" and sys.platform == "linux":
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _host(self, functions: dict[str, int]) -> Host:
        name, reason, julia = self._launcher[:3]
        described = f"{julia.version} at {julia.executable} ({julia.origin})"
        check = _faulthandler.keep_suspended
        return Host(name, reason, described, functions, check, advises_doctor=self._is_quick)
