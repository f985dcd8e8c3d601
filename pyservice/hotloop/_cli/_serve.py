"""Serve gradients and models over HTTP."""

import argparse
import dataclasses
import ipaddress
import logging
import os
import socket
import sys
from pathlib import Path

from .. import _backend, _host
from .._errors import HotloopError, InputError
from .._service.code import named_code
from .._service.settings import Limits, Settings
from . import _placement


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="anything but loopback needs HOTLOOP_TOKEN")
    add("--port", type=int, default=8000, help="8000 by default; 0 picks a free one")
    add(
        "--state-dir",
        type=Path,
        help="where models are stored; without it they end with the server",
    )
    add("--allow-unauthenticated", action="store_true", help="serve a network with no token")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name that clients use")
    add("--request-log", metavar="FILE", help="log each request as a line of JSON; - is stderr")
    _placement.configure(parser)
    own = parser.add_argument_group("your own code").add_argument
    own(
        "--model",
        action="append",
        default=[],
        metavar="NAME=MODULE:FACTORY",
        help="serve the fused methods of what the factory returns; MODULE may be a .py file",
    )
    own(
        "--loss",
        action="append",
        default=[],
        metavar="NAME=FILE.jl:FUNCTION",
        help="serve a Julia loss and its gradients",
    )
    own("--app-dir", type=Path, default=Path(), help="where those are looked for; . by default")
    limits = parser.add_argument_group("limits")
    for name, default in dataclasses.asdict(Limits()).items():
        option, text = "--" + name.replace("_", "-"), f"{default:,} by default"
        limits.add_argument(option, type=_positive, default=default, metavar="N", help=text)


def _listen(host: str, port: int, *, anywhere: bool) -> socket.socket:
    if not 0 <= port < 2**16:
        raise InputError(f"--port is {port}, but it must be from 0 to 65535.")
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, _, protocol, _, address = min(found, key=lambda entry: entry[0])
        if not anywhere and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"--host is {host!r}, which other machines can reach. Set HOTLOOP_TOKEN to a "
                "secret, or pass --allow-unauthenticated to let anyone there use the server."
            )
        # With its protocol named, asyncio turns off Nagle's algorithm for its connections.
        listener = socket.socket(family, socket.SOCK_STREAM, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        raise HotloopError(f"Could not listen on {host}, port {port}: {error}.") from error
    return listener


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("hotloop.service").addHandler(handler)


def run(arguments: argparse.Namespace) -> int:
    """Serve until a signal arrives, and return the exit status."""
    try:
        from .._service.models.local import LocalModels
        from .._service.server import Server
    except ModuleNotFoundError as error:
        message = f'{error.name} is missing. In a clone of hotloop, run: pip install ".[serve]"'
        raise HotloopError(message) from error

    token = os.environ.get("HOTLOOP_TOKEN", "").strip() or None
    limits = Limits(**{x.name: getattr(arguments, x.name) for x in dataclasses.fields(Limits)})
    placement, hosts = _placement.read(arguments), (arguments.host, *arguments.allow_host)
    _backend.select(*placement)  # a missing GPU ends the command here
    code = [
        named_code(what, [x.partition("=")[::2] for x in vars(arguments)[what]], arguments.app_dir)
        for what in ("model", "loss")
    ]
    settings = Settings(
        arguments.state_dir,
        token,
        hosts,
        limits,
        placement,
        code[0],
        code[1],
        arguments.request_log,
    )
    anywhere = token is not None or arguments.allow_unauthenticated
    with _listen(arguments.host, arguments.port, anywhere=anywhere) as listener:
        _log_to_stderr()
        models = LocalModels(settings)
        models.open()
        # Here, and not on a worker: only the main thread can keep a Ctrl-C while Julia starts.
        _host.start()
        server = Server(settings, models)
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        print(f"Serving on http://{host}:{port}", file=sys.stderr, flush=True)
        server.run([listener])
    if server.failure is not None:
        raise server.failure
    return 0
