"""The `--backend` and `--device` options, which several commands share."""

import argparse
import os

from .._backend import Placement
from .._settings import BACKENDS, check_backend


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        default=os.environ.get("HOTLOOP_BACKEND") or "auto",
        help=f"{', '.join(BACKENDS)} (default: HOTLOOP_BACKEND, or auto)",
    )
    parser.add_argument(
        "--device",
        default=os.environ.get("HOTLOOP_DEVICE") or None,
        help="cpu, cuda or such as cuda:1 (default: HOTLOOP_DEVICE, or the CPU)",
    )


def read(arguments: argparse.Namespace) -> Placement:
    """Return the back end and device that were asked for, after checking them."""
    return Placement(*check_backend(arguments.backend, arguments.device))
