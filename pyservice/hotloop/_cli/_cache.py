"""Show what the cache folder holds, or remove some of it."""

import argparse
import contextlib

from .. import _toolchain
from .._errors import SetupError

_KINDS = ("compiled", "derivatives", "tools")


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("show", help="list each part, with its size and last use (the default)")
    actions.add_parser("prune", help="remove compiled code that is no longer used")
    clear = actions.add_parser("clear", help="remove compiled code and derivatives, or KIND")
    clear.add_argument(
        "kind",
        nargs="?",
        choices=[*_KINDS, "all"],
        metavar="KIND",
        help="compiled, derivatives, tools (Julia and Enzyme, which need a network again) or all",
    )


def run(arguments: argparse.Namespace) -> int:
    if _toolchain.cache_folder().is_file():
        raise SetupError(f"The cache folder {_toolchain.cache_folder()} is a file.")
    entries = _toolchain.entries()
    if arguments.action == "prune":
        _remove([entry for entry in entries if entry.is_stale()])
    elif arguments.action == "clear":
        kinds = {None: _KINDS[:2], "all": _KINDS}.get(arguments.kind, (arguments.kind,))
        _remove([entry for entry in entries if entry.kind in kinds])
    else:
        _show(entries)
    return 0


def _show(entries: list[_toolchain.Entry]) -> None:
    print(_toolchain.cache_folder())
    total = 0
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
            size = entry.size()
            name = _name(entry) + (f", from {entry.package}" if entry.package else "")
            print(f"{_megabytes(size):>10}  {entry.kind:<13}{_state(entry):<19}{name}")
            total += size
    print(f"{_megabytes(total):>10}  in all")


def _state(entry: _toolchain.Entry) -> str:
    if entry.is_in_use():
        return "in use"
    if entry.is_stale():
        return "stale"
    days = max(0, int(entry.idle_days))
    return f"used {days} day{'s' * (days > 1)} ago" if days else "used today"


def _remove(entries: list[_toolchain.Entry]) -> None:
    freed = 0
    for entry in entries:
        size = entry.size()
        try:
            is_gone = entry.remove()
        except OSError as error:
            raise SetupError(f"Can't remove {entry.folder} ({error.strerror}).") from error
        print(f"removed {_name(entry)}" if is_gone else f"kept {_name(entry)}, which is in use")
        freed += size * is_gone
    print(f"freed {_megabytes(freed)}")


def _name(entry: _toolchain.Entry) -> str:
    return str(entry.folder.relative_to(_toolchain.cache_folder()))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
