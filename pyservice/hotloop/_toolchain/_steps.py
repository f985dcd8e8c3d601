"""Running one slow step of the set-up in a child process, with progress on stderr."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._errors import SetupError
from .._lock import to_completion
from ._folders import cache_folder, julia_package, unwritable

_LOG_BYTES = 4000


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
    command: Sequence[str | Path],
    *,
    advice: str,
    variables: Mapping[str, str] | None = None,
) -> None:
    """Run `command` with extra environment `variables`. Its output is shown only if it fails."""
    announce(title)
    with tempfile.TemporaryFile() as log:
        # In a session of its own, the child and all that it starts can be ended together.
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(variables or {})},
            start_new_session=True,
        )
        try:
            _watch(child, log.fileno())
        except BaseException:
            to_completion(_kill, child)
            raise
        if child.returncode:
            output = _tail(log.fileno()) or f"exit status {child.returncode}"
            log.seek(0)
            raise StepError(
                f"hotloop failed while {title}:\n\n{output}\n\n{advice}",
                log.read().decode(errors="replace"),
            )


def run_installer(title: str, job: str, folder: Path, argument: str, *, advice: str) -> None:
    """Run a job of the installer that Julia users run too. It takes its own lock."""
    script = julia_package() / "deps" / "install.py"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(cache_folder(), error) from error
    run_step(title, [sys.executable, "-u", script, job, folder, argument], advice=advice)


def _kill(child: "subprocess.Popen[bytes]") -> None:
    """End the child and all that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _watch(child: "subprocess.Popen[bytes]", log: int) -> None:
    from tqdm import tqdm

    # disable=None leaves the ticking line out of log files.
    layout = "  [{elapsed}] {desc}"
    hidden = True if sys.stderr is None else None
    with tqdm(bar_format=layout, leave=False, disable=hidden, dynamic_ncols=True) as line:
        while child.poll() is None:
            line.set_description_str("".join(_tail(log).splitlines()[-1:]).strip())
            time.sleep(0.05)


def _tail(log: int) -> str:
    start = max(0, os.fstat(log).st_size - _LOG_BYTES)
    return os.pread(log, _LOG_BYTES, start).decode(errors="replace").strip()
