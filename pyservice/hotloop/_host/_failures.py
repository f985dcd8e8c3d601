"""Explaining why juliacall can't start: Julia's output, turned into a cause and a way out."""

import re

UNREACHABLE = "Julia's package registry can't be reached"
OFFLINE = f"{UNREACHABLE} while JULIA_PKG_OFFLINE or PYTHON_JULIAPKG_OFFLINE is set"
PREFERENCE_ADVICE = (
    'set exe = "<the path of your Python>" under [PythonCall] in the LocalPreferences.toml of '
    "your Julia environment"
)

_OPENSSL_CLASH = re.compile(r"version .OPENSSL_[\d.]+. not found")
_VERSION_CLASH = "pystr_asstring(jl.__version__) == string(VERSION)"  # PythonCall's assertion
_NOT_INSTALLED = re.compile(
    r"Package \w+ (not found in current path|\S+ is required but does not seem to be installed)"
)
_ERROR_LINE = re.compile(r"^(?:ERROR|\w*Error|Exception): (.+)", re.MULTILINE)


class UnavailableError(Exception):
    """juliacall can't start here. The message says why, and can follow "because"."""

    def __init__(self, reason: str, *, tell_user: bool = False) -> None:
        super().__init__(reason)
        self.tell_user = tell_user
        """Whether using libjulia instead would ignore something that the user asked for."""


def explain(output: str, project: str, version: str) -> str:
    """Return why the child that printed `output` could not start PythonCall.jl `version`."""
    if OFFLINE in output:
        return OFFLINE
    if UNREACHABLE in output:
        return UNREACHABLE
    failed = f"juliacall failed to start in {project}"
    if clash := _OPENSSL_CLASH.search(output):
        return (
            f"{failed}: Julia loads an OpenSSL that is newer than the one Python has loaded "
            f"({clash[0]}). PythonCall.jl does that, through CondaPkg and Pkg, if its `exe` "
            f'preference is "@CondaPkg". Remove that preference, or {PREFERENCE_ADVICE}. If '
            "another package loads OpenSSL, use Julia 1.11, or a Python with OpenSSL 3.5 or later"
        )
    if _VERSION_CLASH in output or _NOT_INSTALLED.search(output):
        return (
            f"{failed}: juliacall {version} needs PythonCall.jl {version} and its dependencies "
            f'installed there. In that environment, run Pkg.add(name = "PythonCall", version = '
            f'"{version}") and Pkg.instantiate()'
        )
    first = _ERROR_LINE.search(output)
    return f"{failed}: {first[1].rstrip('.')}" if first else failed
