"""The operator's own code: a model's factory or a Julia loss, named when the server starts."""

from __future__ import annotations

import functools
import importlib
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hotloop._errors import HotloopError, InputError, InputTypeError

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
"""The name of a model, a loss or a snapshot. It is safe as the name of a file."""
NAME_RULE = "1 to 64 of A-Z, a-z, 0-9, _, . and -, starting with a letter or digit"

_FORMS = {"model": "module:factory", "loss": "file.jl:function"}


class Code(NamedTuple):
    """Where a function is. A relative `source`, which is a module or a file, is in `folder`."""

    source: str
    function: str
    folder: Path

    def __str__(self) -> str:
        return f"{self.source}:{self.function}"


def named_code(what: str, entries: Iterable[tuple[str, str]], folder: Path) -> dict[str, Code]:
    """Check pairs such as `("agent", "my.module:make")`. `what` is "model" or "loss"."""
    found: dict[str, Code] = {}
    for name, text in entries:
        if not isinstance(name, str) or not isinstance(text, str):
            raise InputTypeError(f"A {what} is given as {name!r}: {text!r}, but both must be text.")
        source, _, function = text.rpartition(":")
        if not (source and function):
            raise InputError(f"The {what} {name!r} must be given as NAME={_FORMS[what]}.")
        if not NAME.fullmatch(name):
            raise InputError(f"A {what} is named {name!r}, but a name must be {NAME_RULE}.")
        if name in found:
            raise InputError(f"The {what} {name!r} is given twice. Rename one.")
        found[name] = Code(source, function, folder.absolute())
    return found


def call_factory(name: str, code: Code) -> object:
    """Import a model's factory, and return what it makes. Errors are for the operator's eyes."""
    try:
        factory: Any = functools.reduce(getattr, code.function.split("."), _module(code))
        return factory()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if x.filename != __file__ and "importlib" not in x.filename]
        raise HotloopError(
            f"The model {name!r} could not be made from {code}, looked for in {code.folder}.\n"
            f"{''.join(traceback.format_list(own))}{type(error).__name__}: {error}"
        ) from error


def _module(code: Code) -> ModuleType:
    folder, module = code.folder, code.source
    if is_file := module.endswith(".py"):
        path = (folder / module).resolve(strict=True)
        folder, module = path.parent, path.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    found = importlib.import_module(module)
    if is_file and Path(found.__file__ or "").resolve() != path:
        raise ImportError(f"Another module is named {module}. Rename the file.")
    return found
