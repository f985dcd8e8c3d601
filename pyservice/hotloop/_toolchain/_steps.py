"""Running one slow step of the set-up in child processes, with progress on stderr."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._errors import SetupError
from .._lock import to_completion
from ._folders import cache_folder, julia_package, unwritable

_LOG_BYTES = 4000
_REPORT_SECONDS = 15


class StepError(SetupError):
    """A step's child process failed. The message quotes only the end of its `output`."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def announce(message: str) -> None:
    """Tell the user why they are waiting."""
    if sys.stderr is not None:
        print(f"hotloop: {message}", file=sys.stderr, flush=True)


def run_step(
    title: str,
    *commands: Sequence[str | Path],
    advice: str,
    variables: Mapping[str, str] | None = None,
) -> None:
    """Run `commands` side by side, with extra environment `variables`.

    Their latest line of output serves as progress. The rest is shown only if one of them fails.
    """
    announce(title)
    children: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryFile("a+b") as log:
        try:
            for command in commands:
                # In a session of its own, a child and all that it starts can be ended together.
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, **(variables or {})},
                    start_new_session=True,
                )
                children.append(child)
            status = _watch(children, log.fileno())
        except BaseException:
            to_completion(_kill, children)
            raise
        if status:
            to_completion(_kill, children)
            output = _tail(log.fileno()) or f"exit status {status}"
            log.seek(0)
            raise StepError(
                f"hotloop failed while {title}:\n\n{output}\n\n{advice}",
                log.read().decode(errors="replace"),
            )


def installer() -> Path:
    """Return the script that installs Julia and Enzyme."""
    return julia_package() / "deps" / "install.py"


def run_installer(title: str, job: str, folder: Path, argument: str, *, advice: str) -> None:
    """Run a job of the installer that Julia users run too. It takes its own lock."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(cache_folder(), error) from error
    run_step(title, [sys.executable, "-u", installer(), job, folder, argument], advice=advice)


def _kill(children: "list[subprocess.Popen[bytes]]") -> None:
    """End the children that still run, and all that they started."""
    for child in children:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _watch(children: "list[subprocess.Popen[bytes]]", log: int) -> int:
    """Show progress until all have ended or one has failed. Return the failure's status, or 0."""
    from tqdm import tqdm

    # tqdm's own lock is one of `multiprocessing`, which would fix the user's start method.
    progress = type("Progress", (tqdm,), {"_lock": threading.RLock()})
    layout = "  [{elapsed}] {desc}"
    # disable=None leaves the ticking line out of log files and notebooks, which get whole lines.
    hidden = True if sys.stderr is None else None
    start, reports = time.monotonic(), 1
    with progress(bar_format=layout, leave=False, disable=hidden, dynamic_ncols=True) as line:
        while True:
            statuses = [child.poll() for child in children]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            latest = "".join(_tail(log).splitlines()[-1:]).strip()
            line.set_description_str(latest)
            if line.disable and (seconds := time.monotonic() - start) > reports * _REPORT_SECONDS:
                reports = int(seconds // _REPORT_SECONDS) + 1
                announce(f"  [{tqdm.format_interval(seconds)}] {latest}".rstrip())
            time.sleep(0.05)


def _tail(log: int) -> str:
    start = max(0, os.fstat(log).st_size - _LOG_BYTES)
    return os.pread(log, _LOG_BYTES, start).decode(errors="replace").strip()
