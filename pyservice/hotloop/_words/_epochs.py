"""The passes over the corpus, with their progress bar."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

from hotloop._arrays import Array
from hotloop._errors import InputError
from hotloop._words._corpus import pieces
from hotloop._words._model import Model
from hotloop._words._trainer import Task, Team, piece_size, thread_count
from hotloop._words._vocabulary import Corpus

_LOSS_SAMPLES = 500  # enough for a steady figure on the bar


def _tasks(model: Model, corpus: Corpus, start: int) -> Iterator[Task]:
    """Yield the rest of the epoch that holds position `start`, as tasks for the threads."""
    length = int(model.vocabulary.counts.sum())
    position = start - start % length
    end = position + length
    for ids in pieces(corpus.read(model.vocabulary), piece_size(model.settings)):
        task = Task(ids, int(np.count_nonzero(ids >= 0)), position)
        position += task.words
        if position > end:
            break
        if position > start:
            yield task
    if position != end:
        raise InputError(
            f"The corpus had {length:,} words to train on when it was counted, but now has "
            f"{'more' if position > end else 'fewer'}. It must be the same each time it is read."
        )


def _mean(losses: Array) -> float:
    return float(losses[0] / losses[1]) if losses[1] else math.nan


def train(
    model: Model,
    corpus: Corpus,
    threads: int | None,
    progress: bool,
    save_every: float,
    save: Callable[[], None],
) -> list[float]:
    """Train to the last epoch, and return each one's loss. Keep `model.position` up to date."""
    from tqdm import tqdm

    length, start = int(model.vocabulary.counts.sum()), model.position
    epochs, history = model.settings.epochs, []
    team, saved = Team(model, thread_count(threads)), time.monotonic()
    bar = tqdm(
        total=max(start, epochs * length),
        initial=start,
        unit=" words",
        unit_scale=True,
        disable=not progress,
        mininterval=0.1 if sys.stderr and sys.stderr.isatty() else 10,
    )
    try:
        with bar, team.working():
            for epoch in range(start // length, epochs):
                bar.set_description(f"epoch {epoch + 1}/{epochs}", refresh=False)
                before = shown = team.losses
                for task in _tasks(model, corpus, max(start, epoch * length)):
                    team.submit(task)
                    if progress and (recent := team.losses - shown)[1] >= _LOSS_SAMPLES:
                        bar.set_postfix_str(f"loss {_mean(recent):.3f}", refresh=False)
                        shown = shown + recent
                    bar.update(start + team.words - bar.n)
                    if time.monotonic() - saved >= save_every:
                        team.wait()
                        model.position = start + team.words
                        save()
                        saved = time.monotonic()
                team.wait()
                history.append(_mean(team.losses - before))
                bar.set_postfix_str(f"loss {history[-1]:.3f}", refresh=False)
                bar.update(start + team.words - bar.n)
    finally:
        model.position = start + team.words
    if not start and not team.losses[1]:
        model.position = 0
        raise InputError(
            "No two words were left on any line once rare words were removed and frequent ones "
            "thinned out, so nothing was learnt. Pass --sample 0, or lower --min-count."
        )
    return history
