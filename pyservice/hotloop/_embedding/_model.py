"""`Embedding`: two tables and their optimiser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from hotloop import _checkpoint
from hotloop._arrays import Array, as_array, as_floats, kind_of, require_finite
from hotloop._embedding import _training
from hotloop._embedding._options import check_lr, check_options
from hotloop._embedding._pairs import as_pairs
from hotloop._embedding._state import initial_state, restored_state
from hotloop._errors import CheckpointError, InputError, InputTypeError
from hotloop._lock import ModelLock
from hotloop._settings import check_assignable, check_backend, check_threads, whole

_KIND = "Embedding"


class Embedding:
    """Skip-gram embeddings, trained by steps that touch only the rows they name.

    Args:
        vocab, dim: the shape of both tables.
        optimizer: "sgd", "adagrad" or "adam".
        lr: the learning rate. SGD's is per pair, as in word2vec.
        seed: fixes the starting tables. `None` draws fresh ones.
        dtype: float32 or float64.
        backend: "auto" or "native".
        threads: the most threads to use. Results don't depend on it.
    """

    def __init__(
        self,
        vocab: int,
        dim: int,
        optimizer: str = "sgd",
        lr: float = 0.025,
        seed: int | None = 0,
        *,
        dtype: object = "float32",
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        check_backend(backend)
        seed = None if seed is None else whole("seed", seed, 0, 2**64 - 1)
        self._options = check_options(vocab, dim, optimizer, dtype)
        self._lr = check_lr(lr)
        self._threads = check_threads(threads)
        self._state = initial_state(self._options, seed)
        self._lock = ModelLock()

    def train(self, center_ids: object, context_ids: object, labels: object) -> Any:
        """Take one step for each row of three `[steps, batch]` arrays.

        Returns each step's mean loss, from before its update. Bad input changes nothing. A loss
        that is not finite raises `DivergenceError`; after that or Ctrl-C, finished steps stand.
        """
        vocab, dtype = self.vocab, self._state["center"].dtype
        pairs = as_pairs(center_ids, context_ids, labels, 2, vocab, vocab, dtype)
        with self._lock.held():
            losses = _training.train(self._options, self._state, pairs, self._lr, self._threads)
        return kind_of(center_ids, context_ids, labels)(losses)

    @property
    def center(self) -> Array:
        """A writable `[vocab, dim]` view of the center vectors. Assigning copies values in."""
        return self._state["center"].view()

    @center.setter
    def center(self, values: object) -> None:
        self._assign("center", values)

    @property
    def context(self) -> Array:
        """A writable `[vocab, dim]` view of the context vectors. Assigning copies values in."""
        return self._state["context"].view()

    @context.setter
    def context(self, values: object) -> None:
        self._assign("context", values)

    @property
    def lr(self) -> float:
        """The learning rate of later calls. Setting it compiles nothing."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = check_lr(value)

    @property
    def vocab(self) -> int:
        """The rows of each table."""
        return self._options.vocab

    @property
    def dim(self) -> int:
        """The length of each vector."""
        return self._options.dim

    @property
    def optimizer(self) -> str:
        """The optimiser's name."""
        return self._options.optimizer

    @property
    def steps(self) -> int:
        """The steps taken so far, those of a call that was stopped included."""
        return int(self._state["center.steps"])

    def save(self, path: _checkpoint.StrPath) -> None:
        """Write the options, tables and optimiser state to one file, atomically."""
        with self._lock.held():
            _checkpoint.write(path, _KIND, self._saved_options(), self._state)

    @classmethod
    def load(
        cls, path: _checkpoint.StrPath, *, backend: str = "auto", threads: int | None = None
    ) -> Self:
        """The model that `save` wrote, which continues bit for bit."""
        check_backend(backend)
        threads = check_threads(threads)
        options, arrays = _checkpoint.read(path, _KIND)
        model = cls.__new__(cls)
        try:
            model._restore(options, arrays, threads)
        except (InputError, InputTypeError) as error:
            raise CheckpointError(f"{path} is not a valid Embedding. {error}") from error
        return model

    def __getstate__(self) -> dict[str, Any]:
        with self._lock.held():
            # Copies, since pickle reads them after the lock is released.
            arrays = {name: array.copy() for name, array in self._state.items()}
            return {"options": self._saved_options(), "arrays": arrays, "threads": self._threads}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._restore(state["options"], state["arrays"], state["threads"])

    def __setattr__(self, name: str, value: object) -> None:
        if type(self) is Embedding:  # a subclass may keep its own arguments under these names
            check_assignable(Embedding, name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._saved_options().items())
        return f"Embedding({options})"

    def _saved_options(self) -> dict[str, Any]:
        return {**self._options._asdict(), "lr": self._lr}

    def _restore(
        self, options: Mapping[str, Any], arrays: Mapping[str, Array], threads: int | None
    ) -> None:
        self._options = check_options(*map(options.get, ("vocab", "dim", "optimizer", "dtype")))
        self._lr = check_lr(options.get("lr"))
        self._threads = threads
        self._state = restored_state(self._options, arrays)
        self._lock = ModelLock()

    def _assign(self, name: str, values: object) -> None:
        table, array = self._state[name], as_array(name, values)
        if array.shape != table.shape:
            raise InputError(f"{name} has shape {array.shape}, but it must be {table.shape}.")
        array = as_floats(name, array, table.dtype)
        require_finite(name, array)
        with self._lock.held():
            table[...] = array
