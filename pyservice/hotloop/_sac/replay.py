"""The replay buffer: a ring that the update program samples for itself.

A row is `obs`, `action`, `next_obs`, the reward and a link. The link is -1 if the episode
terminated there, 0 if it was cut short or its next transition has not come, and otherwise the
number of rows to that next transition. Links point to newer rows, which outlive the rows that
point to them, so wrapping around needs no repair.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hotloop._arrays import Array, as_array, as_ids
from hotloop._backend import NATIVE, Backend
from hotloop._lock import to_completion
from hotloop._memory import require_memory, reserve
from hotloop._sac import tensors
from hotloop._sac.options import Options
from hotloop._sac.transitions import BOOLS, LINK, TERMINATED, Packer, flags, per_row

MAX_ENVS = 2**24
CLOSED = -1

# float32 holds every whole number up to here.
_LONGEST_LINK = 2**24


class Replay:
    """The ring buffer of transitions. It is not thread-safe.

    Transition number `t`, counting all that were ever added, is in `rows[t % capacity]`.
    `open_ends[env]` is the number of the transition that the environment's next would continue,
    or `CLOSED`. Links and open ends are kept only if `n_steps > 1`.
    """

    def __init__(self, options: Options, backend: Backend = NATIVE) -> None:
        self.capacity, self.total = options.buffer_size, 0
        what, remedy = f"buffer_size={self.capacity}", "Choose a smaller buffer_size."
        row_bytes = options.row_width * np.dtype(options.dtype).itemsize
        require_memory(self.capacity * row_bytes, what, remedy)
        shape = (self.capacity, options.row_width)
        self.rows = reserve(shape, options.dtype, what, remedy, backend.zeros)
        self._options, self._backend = options, backend
        self.open_ends = np.full(1, CLOSED, np.int64)
        self.packer = Packer(options)
        self._links = options.n_steps > 1

    @property
    def count(self) -> int:
        """How many rows are filled."""
        return min(self.total, self.capacity)

    @property
    def oldest(self) -> int:
        """The row of the oldest transition."""
        return self.total % self.capacity if self.total > self.capacity else 0

    def add(
        self,
        obs: object,
        action: object,
        reward: object,
        next_obs: object,
        terminated: object,
        truncated: object = None,
        env_ids: object = None,
    ) -> None:
        """Check and copy one transition or a batch, as `SAC.add` describes."""
        if env_ids is None and (truncated is None or type(truncated) in BOOLS):
            row = self.packer.pack_one(obs, action, reward, next_obs, terminated)
            if row is not None:
                self._add_one(row, bool(terminated or truncated))
                return
        fields = (obs, action, reward, next_obs, terminated)
        rows: Any = tensors.pack(self._options, *fields) if self._backend.holds(*fields) else None
        if rows is None:
            rows = self.packer.pack(*fields)
        count = len(rows)
        cut: Array | bool = False
        if truncated is not None:
            cut = flags("truncated", truncated, count)
        envs = None
        if env_ids is not None:
            listed = per_row("env_ids", env_ids, count)
            envs = as_ids("env_ids", listed, MAX_ENVS, "the table of environments")
        if not self._links:
            to_completion(self._write, rows, self.total)
            return
        ended = as_array("terminated", rows[:, LINK] == TERMINATED) | cut
        if count == 1 and (envs is None or envs[0] == 0) and isinstance(rows, np.ndarray):
            self._add_one(rows[0], bool(ended[0]))
        else:
            self._add_linked(rows, ended, np.arange(count) if envs is None else envs)

    def _add_one(self, row: Array, ended: bool) -> None:
        number, previous = self.total, CLOSED
        if self._links:
            end = int(self.open_ends[0])
            if end != CLOSED and number - end <= min(self.capacity - 1, _LONGEST_LINK):
                left_at = self.rows[end % self.capacity, self.packer.next_obs]
                if left_at.tolist() == row[self.packer.obs].astype(left_at.dtype).tolist():
                    previous = end
        to_completion(self._write_one, row, number, previous, ended)

    def _write_one(self, row: Array, number: int, previous: int, ended: bool) -> None:
        # In this order, a signal handler that saves the agent sees no link to an uncounted row.
        self.rows[number % self.capacity] = row
        self.total = number + 1
        if self._links:
            if previous != CLOSED:
                self.rows[previous % self.capacity, LINK] = number - previous
            self.open_ends[0] = CLOSED if ended else number

    def _write(self, rows: Any, first: int) -> None:
        total, kept = first + len(rows), rows[-self.capacity :]
        start = (total - len(kept)) % self.capacity
        before_end = min(len(kept), self.capacity - start)
        self.rows[start : start + before_end] = kept[:before_end]
        self.rows[: len(kept) - before_end] = kept[before_end:]
        self.total = total

    def _add_linked(self, rows: Any, ended: Array, envs: Array) -> None:
        first, count = self.total, len(rows)
        if (missing := int(envs.max()) + 1 - len(self.open_ends)) > 0:
            self.open_ends = np.concatenate([self.open_ends, np.full(missing, CLOSED, np.int64)])

        # In this order each environment's rows are adjacent, oldest first.
        order = np.argsort(envs, kind="stable")
        envs, numbers = envs[order], first + order
        ends = np.where(ended[order], CLOSED, numbers)
        repeats = envs[1:] == envs[:-1]
        previous = self.open_ends[envs]
        previous[1:][repeats] = ends[:-1][repeats]

        survives = previous >= max(first + count - self.capacity, 0)
        near = survives & (numbers - previous <= _LONGEST_LINK)
        sources, targets = previous[near], numbers[near]
        joined = self._joined(rows, sources, targets) if near.any() else near[:0]
        latest = np.append(~repeats, True)

        def write() -> None:
            self._write(rows, first)
            self.rows[sources[joined] % self.capacity, LINK] = (targets - sources)[joined]
            self.open_ends[envs[latest]] = ends[latest]

        to_completion(write)

    def _joined(self, rows: Any, sources: Array, targets: Array) -> Array:
        """Whether each source row's `next_obs` equals the `obs` of its target in the new `rows`."""
        first, stored = self.total, (sources % self.capacity, self.packer.next_obs)
        left_at = self.rows[stored] if isinstance(rows, np.ndarray) else self.rows.tensor(*stored)
        fresh = np.flatnonzero(sources >= first)
        left_at[fresh] = rows[sources[fresh] - first, self.packer.next_obs]
        return as_array("obs", (left_at == rows[targets - first, self.packer.obs]).all(1))
