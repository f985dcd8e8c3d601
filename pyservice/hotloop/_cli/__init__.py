"""The `hotloop` command.

A subcommand is a module with a docstring, `configure(parser)` and `run(arguments) -> int`, listed
in `_COMMANDS`. It imports optional packages only inside `run`.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from .._errors import HotloopError
from . import _cache, _doctor, _embed, _serve, _similar, _train

_COMMANDS = {
    "cache": _cache,
    "doctor": _doctor,
    "embed": _embed,
    "serve": _serve,
    "similar": _similar,
    "train": _train,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="hotloop", description="Train small models at the speed of their arithmetic."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.configure(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except HotloopError as error:
        print(f"hotloop {arguments.command}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
