"""The training program, run over a caller's pairs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hotloop import _profile
from hotloop._arrays import Array, empty_like, padded_size
from hotloop._backend import Backend, Call, Stored
from hotloop._bridge import Option, compile_program
from hotloop._checkpoint import StrPath
from hotloop._embedding._limits import require_batch
from hotloop._embedding._options import Options
from hotloop._embedding._pairs import NAMES, Pairs, changed_during_call, pad
from hotloop._embedding._state import by_port
from hotloop._errors import DivergenceError, HotloopError
from hotloop._xla import archive

# Pairs padded at a time: about 1 MB, however long the run.
_CHUNK_PAIRS = 2**16


def _recipe(options: Options, size: int) -> dict[str, Option]:
    shapes = {"centers": options.vocab, "contexts": options.vocab, "dim": options.dim, "size": size}
    return {**shapes, "optimizer": options.optimizer, "dtype": options.dtype}


def _ports(options: Options, state: Mapping[str, Stored], lr: float, count: int) -> dict[str, Any]:
    hyper = {"hyper.lr": np.array(lr, np.float64), "hyper.count": np.array(count, np.int64)}
    return by_port(options, state) | hyper


def _bound(
    backend: Backend,
    options: Options,
    state: Mapping[str, Stored],
    count: int,
    lr: float,
    threads: int | None,
) -> tuple[Call, int]:
    """Bind the program for `count` pairs a step to the state. Return it and the padded count."""
    require_batch(count, options.dim)
    size = padded_size(count)
    program = backend.compile("embedding_train", threads, **_recipe(options, size))
    return program.bind(_ports(options, state, lr, count)), size


def export(
    path: StrPath, options: Options, state: Mapping[str, Stored], batch: int, lr: float
) -> None:
    require_batch(batch, options.dim)
    program = compile_program("embedding_train", None, **_recipe(options, batch))
    archive.export(path, program, _ports(options, state, lr, batch))


def train(
    backend: Backend,
    options: Options,
    state: Mapping[str, Stored],
    pairs: Pairs,
    lr: float,
    threads: int | None,
) -> Any:
    """Update `state` in place, one step for each row of `pairs`, and return the losses."""
    steps, count = pairs[0].shape
    call, size = _bound(backend, options, state, count, lr, threads)
    losses = empty_like(pairs[2], (steps,))
    for start, chunk in _padded_chunks(pairs, size):
        for name, array in zip(NAMES, chunk, strict=True):
            call[f"data.{name}"] = array
        call["output.loss"] = losses[start:]
        if failure := call.run(len(chunk[0])):
            raise _stopped(start + failure.step, failure.message, lr)
    return losses


def profile(
    backend: Backend,
    options: Options,
    state: Mapping[str, Stored],
    pairs: Pairs,
    lr: float,
    threads: int | None,
) -> _profile.Profile:
    """Time the first steps that `train` would take."""
    _profile.require_native(backend.name)
    call, size = _bound(backend, options, state, pairs[0].shape[1], lr, threads)
    _, chunk = next(_padded_chunks(pairs, size))
    steps = min(len(chunk[0]), _profile.MAX_STEPS)
    for name, array in zip(NAMES, chunk, strict=True):
        call[f"data.{name}"] = array
    call["output.loss"] = empty_like(pairs[2], (steps,))
    return _profile.profile(call, steps)


def _padded_chunks(pairs: Pairs, size: int) -> Iterator[tuple[int, list[Array]]]:
    """Each chunk's first step, and its pairs padded to `size`, valid until the next chunk."""
    steps, count = pairs[0].shape
    if count == size:
        yield 0, list(pairs)
        return
    length = min(steps, max(1, _CHUNK_PAIRS // size))
    buffers = [empty_like(array, (length, size)) for array in pairs]
    for start in range(0, steps, length):
        chunk = [buffer[: steps - start] for buffer in buffers]
        for padded, given in zip(chunk, pairs, strict=True):
            pad(padded, given[start : start + length])
        yield start, chunk


def _stopped(step: int, message: str, lr: float) -> HotloopError:
    if "finite" not in message:
        return changed_during_call()
    return DivergenceError(
        f"Training stopped at step {step} of this call (from 0): {message}. That step changed "
        f"nothing, and those before it stand. Start again with an lr below {lr:g}."
    )
