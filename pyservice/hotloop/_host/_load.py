"""The Julia code that loads HotLoop and lists its C functions."""

import os
from collections.abc import Sequence
from pathlib import Path

from .. import _toolchain
from .._errors import SetupError

_ID = 'Base.PkgId(Base.UUID("6f1c5b0e-3a47-4d0b-9c55-8e2f7a91d4c3"), "HotLoop")'
_FAILED = "failed: "

MODULE = f"Base.require({_ID})"


def is_compiled() -> str:
    return f"{_add_to_load_path()}; Base.isprecompiled({_ID})"


def script(depots: Sequence[str] = (), *, exclusive: bool = False) -> str:
    """Code whose value `functions` reads. Compiled code is sought in `depots` first, or only."""
    path = f"String[{', '.join(map(_string, depots))}]"
    path = path if exclusive else f"append!({path}, theirs)"
    return f"""
    let theirs = copy(DEPOT_PATH)
        try
            copy!(DEPOT_PATH, {path})
            {_add_to_load_path()}
            bridge = Base.invokelatest(getglobal, {MODULE}, :Bridge)
            Base.invokelatest(Base.invokelatest(getglobal, bridge, :exports))
        catch error
            "{_FAILED}" * sprint(showerror, error)
        finally
            copy!(DEPOT_PATH, theirs)
        end
    end
    """


def functions(reply: str) -> dict[str, int]:
    if reply.startswith(_FAILED):
        raise SetupError(f"Julia started, but could not load HotLoop: {reply[len(_FAILED) :]}")
    pairs = (entry.split("=") for entry in reply.split(","))
    return {name: int(address) for name, address in pairs}


def _add_to_load_path() -> str:
    # First, so that a HotLoop of another version in the user's environment is not taken.
    package = _string(_toolchain.julia_package())
    return f"{package} in LOAD_PATH || pushfirst!(LOAD_PATH, {package})"


def _string(text: str | Path) -> str:
    """A Julia literal that is right whatever quotes, dollar signs or bytes a path holds."""
    return '"' + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + '"'
