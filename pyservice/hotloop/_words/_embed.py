"""From a corpus to word vectors."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from hotloop._checkpoint import StrPath, as_path, require_writable
from hotloop._errors import DivergenceError, InputError
from hotloop._settings import check_threads, flag, real
from hotloop._toolchain import find_enzyme
from hotloop._words._corpus import open_corpus
from hotloop._words._epochs import train
from hotloop._words._model import load_model, new_model, require_same_settings, resumed_model
from hotloop._words._settings import Settings, check_settings
from hotloop._words._vectors import WordVectors
from hotloop._words._writing import require_spellable


def checkpoint_path(output: StrPath | None, checkpoint: StrPath | None) -> Path | None:
    if checkpoint is not None:
        return as_path(checkpoint)
    return None if output is None else Path(f"{as_path(output)}.checkpoint")


def embed(
    corpus: Any,
    output: StrPath | None = None,
    *,
    dim: int = 100,
    window: int = 5,
    negative: int = 5,
    min_count: int = 5,
    epochs: int = 5,
    sample: float = 1e-3,
    lr: float = 0.025,
    min_lr: float = 1e-4,
    seed: int = 0,
    max_vocab: int | None = None,
    lowercase: bool = False,
    encoding: str | None = None,
    encoding_errors: str = "strict",
    vocab: int | None = None,
    separator: int | None = None,
    binary: bool | None = None,
    checkpoint: StrPath | None = None,
    save_every: float = 600,
    resume: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> WordVectors:
    """Train word vectors on a corpus, by skip-gram with negative sampling (word2vec).

    Args:
        corpus: Text files or folders; lists of words, in anything that can be iterated again; or
            token ids, as an array, lists or `.npy` files.
        output: A file to write the vectors to, in word2vec's format.
        dim: The length of a vector.
        window: The most words on each side of a word that count as its neighbours.
        negative: The negative samples for each neighbour.
        min_count: Words that occur less often are left out.
        epochs: Passes over the corpus, those before a resumption included.
        sample: Words more frequent than about this are subsampled. 0 keeps them all.
        lr, min_lr: The learning rate falls linearly from the first to the second.
        seed: With `threads=1`, a seed gives the same bits each time.
        max_vocab: Keep only this many of the commonest words.
        lowercase: Fold text files to lower case.
        encoding: That of text with no byte-order mark. By default it is UTF-8.
        encoding_errors: "strict", "replace" or "ignore", for bytes that don't fit the encoding.
        vocab: For token ids, the rows of the table. By default it is the highest id plus one.
        separator: For token ids, the id that ends a line.
        binary: Whether `output` is binary. By default it is if its name ends in .bin.
        checkpoint: Where the run is saved when it is interrupted or ends. By default only an
            unfinished run is saved, beside `output`.
        save_every: The seconds between checkpoints.
        resume: Continue from the checkpoint.
        threads: How many threads train. By default there is one for each core.
        progress: Show a progress bar.

    Example:
        >>> lines = [["cats", "purr"], ["dogs", "bark"]] * 50
        >>> hotloop.embed(lines, dim=12, sample=0, progress=False)
        <WordVectors: 4 words, dim 12>
    """
    given = locals()
    settings = check_settings(**{name: given[name] for name in Settings._fields})
    threads, progress = check_threads(threads), flag("progress", progress)
    binary = None if binary is None else flag("binary", binary)
    save_every = real("save_every", save_every, 0, math.inf)
    store = checkpoint_path(output, checkpoint)
    outputs = [as_path(path) for path in (output, store) if path is not None]
    _check_outputs(outputs, store, flag("resume", resume))
    source = open_corpus(corpus, settings, outputs)
    find_enzyme()  # If this system can't have it, say so before Julia is installed.

    if resume and store is not None:
        model = load_model(store)
        require_same_settings(model, settings, store)
        model = resumed_model(model, settings, source.count(), store)
    else:
        model = new_model(settings, source.count())
    words, counts = model.vocabulary
    if output is not None and words is not None:
        require_spellable(words)

    def save() -> None:
        if store is not None:
            model.save(store)

    start = model.position
    try:
        losses = train(model, source, threads, progress, save_every, save)
        keys = range(len(counts)) if words is None else words
        vectors = WordVectors(keys, model.vectors(), counts, losses)
        if output is not None:
            vectors.save(output, binary)
    except BaseException as error:
        if model.position > start and not isinstance(error, DivergenceError):
            save()
        raise
    if checkpoint is not None:
        save()
    elif store is not None:
        store.unlink(missing_ok=True)
    return vectors


def _check_outputs(outputs: list[Path], store: Path | None, resume: bool) -> None:
    for path in outputs:
        require_writable(path)
    if len({os.path.realpath(path) for path in outputs}) < len(outputs):
        raise InputError(f"{store} is both the output and the checkpoint. Name two files.")
    if store is None:
        if resume:
            raise InputError("resume needs the checkpoint, or the output that it lies beside.")
    elif resume and not os.path.exists(store):
        raise InputError(f"There is no checkpoint {store} to resume. Name it with --checkpoint.")
    elif not resume and os.path.exists(store):
        raise InputError(f"{store} already exists. Go on from it with --resume, or delete it.")
