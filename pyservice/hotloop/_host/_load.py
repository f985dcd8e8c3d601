"""The Julia code that loads HotLoop and lists its C functions."""

import os
from collections.abc import Sequence
from pathlib import Path

from .. import _toolchain
from .._errors import SetupError

_ID = 'Base.PkgId(Base.UUID("6f1c5b0e-3a47-4d0b-9c55-8e2f7a91d4c3"), "HotLoop")'
_FAILED = "failed: "

MODULE = f"Base.require({_ID})"


def is_compiled(depots: Sequence[str | None]) -> str:
    """Return Julia code that tells whether `depots` hold a compiled HotLoop that can be loaded."""
    return _with_depots(depots, f"Base.isprecompiled({_ID})", "false")


def script(depots: Sequence[str | None], *, quick: bool = False) -> str:
    """Return Julia code that loads HotLoop from `depots`. Pass its value to `functions`.

    A depot is a folder in which Julia keeps compiled packages. `None` stands for those that the
    running Julia already has. Its own list is put back afterwards. With `quick`, the further
    images of a quick depot are loaded too.
    """
    owner = f"Base.invokelatest(getglobal, {MODULE}, :Bridge)"
    if quick:
        path = f"push!(LOAD_PATH, {_string(_toolchain.quick_packages())})"
        owner = f"({path}; {MODULE}; Base.require(Main, :HotLoopEngine))"
    exports = f"Base.invokelatest(Base.invokelatest(getglobal, {owner}, :exports))"
    return _with_depots(depots, exports, f'"{_FAILED}" * sprint(showerror, error)')


def pythoncall(project: str, depots: Sequence[str]) -> str:
    """Return Julia code that loads PythonCall from `project`, as juliacall would have at the start.

    The load path and the depots are first set anew from the environment variables. `depots` are
    those of HotLoop, whose extension loads too. The code's value is an error message, or empty.
    """
    paths = "Base.init_depot_path(); Base.init_load_path()"
    using = "Core.eval(Main, :(import CompilerSupportLibraries_jll as _; using PythonCall))"
    code = f'Base.set_active_project({_string(project)}); {using}; ""'
    return paths + _with_depots([*depots, None], code, "sprint(showerror, error)")


def _with_depots(depots: Sequence[str | None], code: str, on_error: str) -> str:
    additions = "; ".join(
        "append!(DEPOT_PATH, theirs)" if x is None else f"push!(DEPOT_PATH, {_string(x)})"
        for x in depots
    )
    return f"""
    let theirs = copy(DEPOT_PATH)
        try
            empty!(DEPOT_PATH); {additions}
            {_add_to_load_path()}
            {code}
        catch error
            {on_error}
        finally
            copy!(DEPOT_PATH, theirs)
        end
    end
    """


def functions(reply: str) -> dict[str, int]:
    """Parse the value of `script`: the address of each C function, by name."""
    if reply.startswith(_FAILED):
        raise SetupError(f"Julia started, but could not load HotLoop: {reply[len(_FAILED) :]}")
    pairs = (entry.split("=") for entry in reply.split(","))
    return {name: int(address) for name, address in pairs}


def _add_to_load_path() -> str:
    # First, so that a HotLoop of another version in the user's environment is not taken.
    package = _string(_toolchain.julia_package())
    return f"{package} in LOAD_PATH || pushfirst!(LOAD_PATH, {package})"


def _string(text: str | Path) -> str:
    """Return a Julia string literal for a path, whatever quotes, dollar signs or bytes it has."""
    return '"' + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + '"'
