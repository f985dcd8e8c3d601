"""`Embedding`: two tables and their optimiser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hotloop import _backend, _checkpoint
from hotloop._arrays import Array, as_array, as_floats, kind_of, require_finite
from hotloop._backend import Backend, on_host
from hotloop._embedding import _training
from hotloop._embedding._limits import MAX_PAIRS
from hotloop._embedding._options import check_lr, check_options
from hotloop._embedding._pairs import as_held_pairs, as_pairs
from hotloop._embedding._state import initial_state, restored_state
from hotloop._errors import CheckpointError, InputError, InputTypeError
from hotloop._lock import ModelLock
from hotloop._profile import Profile
from hotloop._settings import check_assignable, check_backend, check_threads, reported, whole

if TYPE_CHECKING:
    from typing_extensions import Self

_KIND = "Embedding"


class Embedding:
    """Two tables of skip-gram embeddings, with a sparse optimiser that trains them.

    Args:
        vocab, dim: the shape of both tables.
        optimizer: "sgd", "adagrad" or "adam".
        lr: the learning rate. SGD's is per pair, as in word2vec.
        seed: fixes the starting tables. `None` draws fresh ones.
        dtype: float32 or float64.
        backend: "auto", "native", "xla" or "reactant". "auto" is XLA on a GPU, and else native.
        device: "cpu", "cuda" or such as "cuda:1". If it is left out, "auto" and "xla" start on the
            CPU, and move to the GPU of the first CUDA tensor that `train` is given.
        threads: the most threads that the native engine uses. Results don't depend on it.

    Example:
        >>> model = hotloop.Embedding(vocab=10, dim=4)
        >>> center_ids = context_ids = np.tile(np.arange(8), (100, 1))  # 100 steps of 8 pairs
        >>> labels = np.ones((100, 8))
        >>> losses = model.train(center_ids, context_ids, labels)
        >>> model.steps, model.center.shape
        (100, (10, 4))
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
        device: Any = None,
        threads: int | None = None,
    ) -> None:
        self._place(backend, device)
        seed = None if seed is None else whole("seed", seed, 0, 2**64 - 1)
        self._options = check_options(vocab, dim, optimizer, dtype)
        self._lr = check_lr(lr)
        self._threads = check_threads(threads)
        self._state = initial_state(self._options, seed, self._backend)
        self._lock = ModelLock()

    def train(self, center_ids: object, context_ids: object, labels: object) -> Any:
        """Take one optimiser step for each row of three `[steps, batch]` arrays.

        Bad input changes nothing. A loss that is not finite raises `DivergenceError`. After that
        or Ctrl-C, the finished steps are kept.

        Args:
            center_ids, context_ids: Each pair's rows in the two tables, counted from 0.
            labels: 1 for a pair that was observed, 0 for a negative sample, or a number between.

        Returns:
            Each step's mean loss, from before its update.

        Example:
            >>> model.train([[0, 1]], [[2, 3]], [[1, 0]]).shape
            (1,)
        """
        vocab, dtype = self.vocab, self._state["center"].dtype
        given = center_ids, context_ids, labels
        with self._lock.held():
            backend = self._backend.following(
                center_ids=center_ids, context_ids=context_ids, labels=labels
            )
            checked = as_held_pairs if backend.holds(*given) else as_pairs
            pairs = checked(*given, 2, vocab, vocab, dtype)
            if backend is not self._backend:
                self._move(backend)
            losses = _training.train(
                backend, self._options, self._state, pairs, self._lr, self._threads
            )
        return kind_of(*given)(losses)

    def profile(self, center_ids: object, context_ids: object, labels: object) -> Profile:
        """Time each operation of a step. It runs on a copy, so the model is unchanged.

        Args:
            center_ids, context_ids, labels: As for `train`.

        Example:
            >>> model.profile(center_ids, context_ids, labels).failure is None
            True
        """
        dtype = self._state["center"].dtype
        pairs = as_pairs(center_ids, context_ids, labels, 2, self.vocab, self.vocab, dtype)
        with self._lock.held():
            return _training.profile(
                self._backend, self._options, self._state, pairs, self._lr, self._threads
            )

    @property
    def center(self) -> Array:
        """The `[vocab, dim]` center vectors: a writable view, or on XLA a read-only copy.

        Assigning copies values in.
        """
        return self._table("center")

    @center.setter
    def center(self, values: object) -> None:
        self._assign("center", values)

    @property
    def context(self) -> Array:
        """The `[vocab, dim]` context vectors, which are read and assigned as `center` is."""
        return self._table("context")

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

    @reported
    def backend(self) -> str:
        """The back end in use: "native", "xla" or "reactant"."""
        return self._backend.name

    @reported
    def device(self) -> str | None:
        """Where the model runs: "cpu" or such as "cuda:0". `None` if Reactant chooses."""
        return self._backend.device

    @property
    def steps(self) -> int:
        """The steps taken so far, those of a call that was stopped included."""
        return int(self._state["center.steps"])

    def save(self, path: _checkpoint.StrPath) -> None:
        """Write the options, the tables and the optimiser's state to one file, atomically.

        Args:
            path: The file to write.

        Example:
            >>> model.save("embedding.safetensors")
        """
        with self._lock.held():
            _checkpoint.write(path, _KIND, self._saved_options(), on_host(self._state))

    def export(self, path: _checkpoint.StrPath, *, batch: int) -> None:
        """Write the training program and the present state for `hotloop.Exported`.

        Args:
            path: The file to write.
            batch: How many pairs each step takes.

        Example:
            >>> model.export("embedding.zip", batch=32)
        """
        batch = whole("batch", batch, 1, MAX_PAIRS)
        with self._lock.held():
            _training.export(path, self._options, self._state, batch, self._lr)

    @classmethod
    def load(
        cls,
        path: _checkpoint.StrPath,
        *,
        backend: str = "auto",
        device: Any = None,
        threads: int | None = None,
    ) -> Self:
        """Open a checkpoint of `save`. On the same back end, training continues bit for bit.

        Args:
            path: The checkpoint.
            backend, device, threads: As in the constructor. Checkpoints don't hold these.

        Example:
            >>> hotloop.Embedding.load("embedding.safetensors").steps == model.steps
            True
        """
        model = cls.__new__(cls)
        model._place(backend, device)
        threads = check_threads(threads)
        options, arrays = _checkpoint.read(path, _KIND)
        try:
            model._restore(options, arrays, threads)
        except (InputError, InputTypeError) as error:
            raise CheckpointError(f"{path} is not a valid Embedding. {error}") from error
        return model

    def __getstate__(self) -> dict[str, Any]:
        with self._lock.held():
            # Copies, since pickle reads them after the lock is released.
            arrays = {name: array.copy() for name, array in self._state.items()}
            machine = {"threads": self._threads, "placement": self._placement}
            return {"options": self._saved_options(), "arrays": arrays, **machine}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._place(*state.get("placement", ("auto", None)))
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
        self._state = restored_state(self._options, arrays, self._backend)
        self._lock = ModelLock()

    def _place(self, backend: object, device: object) -> None:
        self._placement = check_backend(backend, device)
        self._backend = _backend.select(*self._placement)

    def _move(self, backend: Backend) -> None:
        state = restored_state(self._options, on_host(self._state), backend)
        vars(self).update(_state=state, _backend=backend, _placement=(backend.name, backend.device))

    def _table(self, name: str) -> Array:
        table: Array = np.asarray(self._state[name]).view()
        # Writing to a copy would be lost without a word.
        table.flags.writeable = self._backend.on_host
        return table

    def _assign(self, name: str, values: object) -> None:
        table, array = self._state[name], as_array(name, values)
        if array.shape != table.shape:
            raise InputError(f"{name} has shape {array.shape}, but it must be {table.shape}.")
        array = as_floats(name, array, table.dtype)
        require_finite(name, array)
        with self._lock.held():
            self._state[name][...] = array
