"""The user's options for juliacall, and for juliapkg, which builds juliacall's environments.

Both take each option from Python's command line (`-X juliacall-project=…`), or else from an
environment variable (`PYTHON_JULIACALL_PROJECT`). hotloop reads them in the same order.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import _toolchain
from .._errors import SetupError
from .._toolchain import Julia
from ._failures import UnavailableError

# hotloop sets these through variables, which a `-X` option of the same name would override.
_SET_BY_HOTLOOP = tuple(
    f"juliacall-{name}" for name in ("exe", "home", "lib", "project", "handle-signals")
)


class Option(NamedTuple):
    value: str
    source: str
    """The variable or `-X` option that gave the value, for messages."""


class Choice(NamedTuple):
    """What juliacall is to run."""

    julia: Julia
    project: Option | None
    """The absolute path of the user's Julia environment. `None` leaves it to hotloop."""


def read(package: str, name: str, *, variable: str | None = None) -> Option | None:
    """Return an option of `package`, or `None` if it is unset or empty.

    `variable` names the environment variable where that does not follow from `name`.
    """
    key = f"{package}-{name}"
    if given := sys._xoptions.get(key):
        return Option("yes" if given is True else given, f"-X {key}")
    variable = variable or f"PYTHON_{package}_{name}".upper()
    return Option(value, variable) if (value := os.environ.get(variable)) else None


def choice() -> Choice:
    """Return the Julia and the environment that the options name. juliacall's go first."""
    project, julia = read("juliacall", "project"), _juliacall_program()
    fallback = read("juliapkg", "exe")
    if project is None and (project := read("juliapkg", "project")):
        # juliapkg fills this folder on first use, and notes there which Julia it was filled for.
        meta = _toolchain.read_record(Path(project.value, "pyjuliapkg", "meta.json"))
        if "executable" in meta:
            fallback = fallback or Option(meta["executable"], f"the Julia of {project.source}")
        elif not any(Path(project.value).glob("*Manifest*.toml")):
            project = None
    if project:
        project = project._replace(value=os.path.abspath(project.value))
    return Choice(_toolchain.named_julia(*julia) if julia else _other_julia(fallback), project)


def any_given() -> bool:
    """Return whether any option of juliacall is set, or juliapkg's environment or Julia."""
    variables = (name for name, value in os.environ.items() if value)
    return (
        any(name.startswith("PYTHON_JULIACALL_") for name in variables)
        or any(key.startswith("juliacall-") for key in sys._xoptions)
        or any(read("juliapkg", name) for name in ("project", "exe"))
    )


def _juliacall_program() -> Option | None:
    if program := read("juliacall", "exe"):
        return program
    folder = read("juliacall", "home", variable="PYTHON_JULIACALL_BINDIR")
    return folder and folder._replace(value=os.path.join(folder.value, "julia"))


def _other_julia(of_juliapkg: Option | None) -> Julia:
    if of_juliapkg is None or os.environ.get("HOTLOOP_JULIA"):
        return _toolchain.find_julia()
    try:
        return _toolchain.named_julia(*of_juliapkg)
    except SetupError as error:
        # It may have been set for another package's sake, so libjulia stays possible.
        raise UnavailableError(str(error).rstrip("."), tell_user=True) from None


def command_line() -> list[str]:
    """Return the `-X` arguments with which a child imports juliacall as this process will."""
    return [
        f"-X{key}" if value is True else f"-X{key}={value}"
        for key, value in sys._xoptions.items()
        if key.startswith("juliacall-") and key not in _SET_BY_HOTLOOP
    ]


@contextlib.contextmanager
def overridden() -> Iterator[None]:
    """Inside the block, hide from juliacall the `-X` options that hotloop's variables replace."""
    hidden = {key: sys._xoptions.pop(key) for key in _SET_BY_HOTLOOP if key in sys._xoptions}
    try:
        yield
    finally:
        sys._xoptions.update(hidden)
