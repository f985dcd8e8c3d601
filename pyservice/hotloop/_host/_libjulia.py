"""The libjulia host: Julia's embedding interface, through ctypes."""

import ctypes
import functools
import os
import sys

from .. import _toolchain
from .._errors import SetupError
from ._launcher import Launcher

_OPTIONS = (b"--handle-signals=yes", b"--threads=1", b"--gcthreads=1", b"--startup-file=no")
# Julia keeps pointers into its arguments.
_arguments = (ctypes.c_char_p * (len(_OPTIONS) + 2))(b"julia", *_OPTIONS, None)


def launcher(reason: str) -> Launcher:
    """Find a Julia to embed directly, with only its standard library on the load path."""
    julia = _toolchain.find_julia()
    variables = {"JULIA_LOAD_PATH": "@stdlib"}
    return Launcher("libjulia", reason, julia, variables, functools.partial(_initialise, julia))


def load(julia: _toolchain.Julia) -> ctypes.CDLL:
    """Open libjulia. Calls through the result release the GIL."""
    _check_libstdcxx()
    library = ctypes.CDLL(julia.library, ctypes.RTLD_GLOBAL)
    library.jl_eval_string.restype = ctypes.c_void_p
    library.jl_string_ptr.argtypes = [ctypes.c_void_p]
    library.jl_string_ptr.restype = ctypes.c_char_p
    return library


def evaluate(library: ctypes.CDLL, code: str) -> str:
    """Run Julia code whose value is a `String`. Call this on the thread that started Julia."""
    value = library.jl_eval_string(os.fsencode(code))
    if value is None:
        raise SetupError(f"Julia could not run hotloop's start-up code:\n{code}")
    return os.fsdecode(library.jl_string_ptr(value))


def _initialise(julia: _toolchain.Julia, library: ctypes.CDLL) -> None:
    count = ctypes.c_int(len(_arguments) - 1)
    values = ctypes.cast(_arguments, ctypes.POINTER(ctypes.c_char_p))
    library.jl_parse_opts(ctypes.byref(count), ctypes.byref(values))
    # Julia 1.12 renamed this function.
    init = getattr(library, "jl_init_with_image_file", None) or library.jl_init_with_image
    init(os.fsencode(julia.bindir), None)
    sys.meta_path.insert(0, _RefuseJuliacall())


class _RefuseJuliacall:
    """Turns a later `import juliacall`, which would start Julia twice and crash, into an error."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "juliacall":
            raise ImportError(
                "hotloop has already started Julia without juliacall, and a process can start it "
                "only once. Import juliacall before the first hotloop call.",
                name=name,
            )


def _check_libstdcxx() -> None:
    # libjulia's loader ends the process if the libstdc++ already in it is too old.
    if sys.platform != "linux":
        return
    try:
        loaded = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)
    except OSError:
        return
    dlvsym = ctypes.CDLL(None).dlvsym
    dlvsym.restype = ctypes.c_void_p
    symbol = b"_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
    if dlvsym(ctypes.c_void_p(loaded._handle), symbol, b"GLIBCXX_3.4.30") is None:
        raise SetupError(
            "This process has loaded a libstdc++ older than GCC 12's, which Julia can't run with. "
            "Upgrade it (in a conda environment: conda install -c conda-forge libstdcxx-ng)."
        )
