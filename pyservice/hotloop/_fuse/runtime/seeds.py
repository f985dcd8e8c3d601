"""Seeds a program's random draws from torch's generators."""

from __future__ import annotations

import numpy as np
import torch

from hotloop._bridge import Port

# torch keeps a CUDA generator's offset a multiple of this.
_OFFSET_UNIT = 4
# A program adds each draw's number to the seed's second word, so steps must be further apart.
_STEP_BITS = 24


class Seeds:
    """Each step takes a seed of its own, so the draws don't depend on how steps form calls.

    A step that draws both on the CPU and on a GPU has two generators, and its seeds depend on both.
    `values` are on the CPU.
    """

    def __init__(
        self,
        generator: torch.Generator | tuple[torch.Generator, ...],
        port: Port,
        steps: int,
        into: torch.Tensor | None = None,
    ) -> None:
        if into is None:
            into = torch.empty((steps, *port.shape), dtype=torch.int64, device="cpu")
        first, *others = generator if isinstance(generator, tuple) else (generator,)
        self.values, self._sources = into, [_source(first, into)]
        for other in others:
            self._sources.append(_source(other, more := torch.empty_like(into)))
            into ^= more

    def keep_only(self, steps: int) -> None:
        """Give back the seeds of the steps that were not taken.

        If another thread has drawn since, they stay spent, or it would get its numbers twice.
        """
        for source in self._sources:
            source.keep_only(steps)


def _source(generator: torch.Generator, into: torch.Tensor) -> _Drawn | _Counted:
    return (_Drawn if generator.device.type == "cpu" else _Counted)(generator, into)


class _Drawn:
    """Seeds that a CPU's generator draws."""

    def __init__(self, generator: torch.Generator, into: torch.Tensor) -> None:
        self._generator, self._shape, self._before = generator, into.shape, generator.get_state()
        into.random_(generator=generator)

    def _state_after(self, steps: int) -> torch.Tensor:
        copy = torch.Generator("cpu")
        copy.set_state(self._before)
        seeds = torch.empty((steps, *self._shape[1:]), dtype=torch.int64, device="cpu")
        seeds.random_(generator=copy)
        return copy.get_state()

    def keep_only(self, steps: int) -> None:
        wanted, expected = self._state_after(steps), self._state_after(self._shape[0])
        if torch.equal(self._generator.get_state(), expected):
            self._generator.set_state(wanted)


class _Counted:
    """Seeds made of a CUDA generator's seed and offset, which moves on by one unit for each step.

    Drawing them would launch a kernel, whose numbers depend on how many it draws at once.
    """

    def __init__(self, generator: torch.Generator, into: torch.Tensor) -> None:
        self._generator, self._steps = generator, len(into)
        self._seed, self._start = generator.initial_seed(), generator.get_offset()
        generator.set_offset(self._offset_after(self._steps))
        words = into.numpy().view(np.uint64)
        counts = np.arange(self._steps, dtype=np.uint64) + np.uint64(self._start // _OFFSET_UNIT)
        words[:, 0], words[:, 1] = self._seed, counts << np.uint64(_STEP_BITS)

    def _offset_after(self, steps: int) -> int:
        return self._start + _OFFSET_UNIT * steps

    def keep_only(self, steps: int) -> None:
        now = self._generator.initial_seed(), self._generator.get_offset()
        if now == (self._seed, self._offset_after(self._steps)):
            self._generator.set_offset(self._offset_after(steps))
