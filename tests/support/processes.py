"""Fresh Python processes: Julia starts once in each, and a crash must not take pytest with it."""

import contextlib
import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import hotloop
from hotloop import _toolchain

HANG_SECONDS = 900  # Only there to end a hang: a first start may have to compile everything.

# With zero tables the loss is log 2, whatever the ids and labels.
PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import hotloop

def gradient(pairs=3, dim=2):
    table, ids = np.zeros((5, dim), np.float32), np.arange(pairs) % 5
    loss, _, _ = hotloop.embedding_grad(table, table.copy(), ids, ids, np.ones(pairs, np.float32))
    assert abs(loss - np.log(2)) < 1e-6, loss

def new_agent():
    agent = hotloop.SAC(3, 1, hidden=(16, 16), batch_size=8, buffer_size=64, seed=0)
    obs = np.random.default_rng(0).standard_normal((32, 3), np.float32)
    agent.add(obs, np.zeros((32, 1), np.float32), obs[:, 0], obs, np.zeros(32, bool))
    return agent

def from_threads(work, count=3):
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))
"""


@contextlib.contextmanager
def started(*command: object, cwd: Path | None = None, **variables: object) -> Iterator:
    """Start a command with pipes on all three streams. A variable given as None is unset."""
    source = Path(hotloop.__file__).parents[1]
    merged = {**os.environ, "PYTHONPATH": source, **variables}
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        list(map(str, command)), cwd=cwd, env=environment, text=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process: subprocess.Popen, status: int = 0) -> subprocess.CompletedProcess:
    """Wait for a process, and check its exit status."""
    stdout, stderr = process.communicate(timeout=HANG_SECONDS)
    assert process.returncode == status, f"status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def run(*command: object, status: int = 0, **options: object) -> subprocess.CompletedProcess:
    with started(*command, **options) as process:
        return finish(process, status)


def script(code: str, *, first: str = "") -> list[str]:
    """The command that runs `first`, the prelude above, then `code`."""
    return [sys.executable, "-c", f"{first}\n{PRELUDE}\n{textwrap.dedent(code)}"]


def python(code: str, *, first: str = "", **options: object) -> subprocess.CompletedProcess:
    return run(*script(code, first=first), **options)


def wait_for(stream: Iterator[str], text: str) -> None:
    """Read lines until one holds `text`."""
    seen = []
    for line in stream:
        if text in line:
            return
        seen.append(line)
    raise AssertionError(f"the process ended without printing {text!r}:\n{''.join(seen)}")


def scratch_cache(folder: Path, *, enzyme: bool = True, depots: bool = False) -> dict[str, object]:
    """Variables for a new cache in `folder`, which borrows the slow parts of the usual one."""
    tools = folder / _toolchain.platform_name()
    tools.mkdir(parents=True)
    julia = _toolchain.find_julia()
    borrowed = [_toolchain.find_enzyme().library.parent] if enzyme else []
    borrowed += [_toolchain.precompile(julia).parent] if depots else []
    for part in borrowed:
        (tools / part.name).symlink_to(part)
    return {"HOTLOOP_CACHE": folder, "HOTLOOP_JULIA": julia.executable}
