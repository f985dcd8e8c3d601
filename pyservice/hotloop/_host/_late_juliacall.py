"""Adding juliacall to a Julia that a quick start began without it.

A quick start leaves out PythonCall.jl, which takes longer to compile than all the rest. A program
that asks for juliacall afterwards must still get it, but juliacall's own import would start Julia
a second time. So that import is told to start nothing, and PythonCall is loaded by hotloop.
"""

import ctypes
import os
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from .. import _toolchain
from .._errors import HotloopError
from . import _environment, _load, _process_state
from ._failures import UnavailableError
from ._host import Host

# PythonCall expects to be loaded by a thread that holds the GIL, and such a call keeps it.
_EVALUATE = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)


class LateJuliacall(MetaPathFinder, Loader):
    """Imports juliacall into `host`'s Julia, which loaded HotLoop from `depots`."""

    def __init__(self, host: Host, depots: Sequence[str]) -> None:
        self._host, self._depots = host, depots
        self._failure: str | None = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "juliacall" else None
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        try:
            self._host.guard()
            self._attach(module)
        except (UnavailableError, HotloopError) as error:
            message = f"juliacall can't join the Julia that hotloop has started: {error}"
            raise ImportError(message, name="juliacall") from error
        self._host.name, self._host.reason = "juliacall", "it was imported after a quick start"

    def _attach(self, module: ModuleType) -> None:
        if self._failure is not None:  # PythonCall may be half loaded, and can't be loaded again.
            raise UnavailableError(self._failure)
        _, variables = _environment.prepare(retry=False)
        _toolchain.offer_enzyme()
        variables |= {
            "PYTHON_JULIACALL_INIT": "no",
            "__JULIA_PYTHONCALL_EMBEDDED_LIBPTR__": hex(ctypes.pythonapi._handle),
            "HOTLOOP_PRECOMPILE": "0",  # HotLoop's extension would otherwise take minutes.
        }
        code = _load.pythoncall(variables["PYTHON_JULIACALL_PROJECT"], self._depots)
        with _process_state.preserved(variables), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch was imported before juliacall")
            self._loader.exec_module(module)
            reply = _EVALUATE(self._host.functions["evaluate"])(os.fsencode(code))
        if reply:
            self._failure = os.fsdecode(reply)
            raise UnavailableError(self._failure)
