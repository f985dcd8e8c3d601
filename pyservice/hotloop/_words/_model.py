"""The state of a training run, which is two tables and a position, and its checkpoint."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotloop import _bridge, _checkpoint
from hotloop._arrays import Array
from hotloop._errors import CheckpointError, InputError
from hotloop._memory import require_memory, reserve
from hotloop._settings import whole
from hotloop._words._settings import Settings, check_settings
from hotloop._words._vocabulary import Vocabulary

_KIND = "word_vectors"
_REMEDY = "Raise --min-count, set --max-vocab, or lower --dim."
_ROWS_AT_ONCE = 4096


@dataclass
class Model:
    settings: Settings
    vocabulary: Vocabulary
    center: Array
    context: Array
    """Both tables may have columns of zeros beyond `dim`."""
    position: int
    """The words trained on so far, over all epochs."""

    def vectors(self) -> Array:
        return np.ascontiguousarray(self.center[:, : self.settings.dim])

    def save(self, path: Path) -> None:
        words, counts = self.vocabulary
        arrays = {
            "center": self.vectors(),
            "context": self.context[:, : self.settings.dim],
            "counts": counts,
            "words": np.frombuffer(json.dumps(words).encode(), np.uint8),
        }
        _checkpoint.write(
            path, _KIND, {**self.settings._asdict(), "position": self.position}, arrays
        )


def _tables(rows: int, dim: int) -> list[Array]:
    # Whole vectors spare the kernels their masks. The padding has no gradient, so it stays zero.
    width = int(_bridge.info()["vector_width"])
    shape, what = (rows, -(-dim // width) * width), f"{rows:,} words of dim {dim}"
    require_memory(4 * 4 * rows * shape[1], what, _REMEDY)  # saving copies both
    return [reserve(shape, "float32", what, _REMEDY) for _ in range(2)]


def new_model(settings: Settings, vocabulary: Vocabulary) -> Model:
    """Centers uniform within ±1 / dim and contexts zero, as in gensim. Untrained ids stay zero."""
    dim, generator = settings.dim, np.random.default_rng(settings.seed)
    center, context = _tables(len(vocabulary.counts), dim)
    trained = np.flatnonzero(vocabulary.counts)
    for start in range(0, len(trained), _ROWS_AT_ONCE):
        rows = trained[start : start + _ROWS_AT_ONCE]
        center[rows, :dim] = (2 * generator.random((len(rows), dim), np.float32) - 1) / dim
    return Model(settings, vocabulary, center, context, 0)


def load_model(path: Path) -> Model:
    options, arrays = _checkpoint.read(path, _KIND)
    try:
        settings, position = (
            check_settings(**options),
            whole("position", options["position"], 0, 2**62),
        )
        center, context, counts = arrays["center"], arrays["context"], arrays["counts"]
        words = json.loads(arrays["words"].tobytes())
        rows = len(counts if words is None else words)
        found = [(x.dtype.name, x.shape) for x in (center, context, counts)]
        if found != [("float32", (rows, settings.dim))] * 2 + [("int64", (rows,))]:
            raise ValueError(f"they are {found}")
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} has arrays that don't fit its options ({error}).") from error
    return Model(settings, Vocabulary(words, counts), center, context, position)


def require_same_settings(saved: Model, settings: Settings, path: Path) -> None:
    for name, old, new in zip(Settings._fields, saved.settings, settings, strict=True):
        if old != new and name not in ("epochs", "encoding", "encoding_errors"):
            raise InputError(
                f"{name} is {new}, but the run in {path} has {old}. Resume with the same settings; "
                "only the epochs and the threads may change."
            )


def resumed_model(saved: Model, settings: Settings, vocabulary: Vocabulary, path: Path) -> Model:
    words, counts = saved.vocabulary
    if words != vocabulary.words or not np.array_equal(counts, vocabulary.counts):
        raise InputError(
            f"The corpus is not the one that {path} was trained on: its words or their counts "
            "differ. Name that corpus, or start a new run."
        )
    center, context = _tables(len(counts), settings.dim)
    center[:, : settings.dim], context[:, : settings.dim] = saved.center, saved.context
    return Model(settings, vocabulary, center, context, saved.position)
