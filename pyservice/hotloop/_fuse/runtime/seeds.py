"""Seeds a program's random draws from one of torch's generators."""

from __future__ import annotations

import torch

from hotloop._bridge import Port


class Seeds:
    """Each step takes a seed of its own, so the draws don't depend on how steps form calls."""

    def __init__(
        self, generator: torch.Generator, port: Port, steps: int, into: torch.Tensor | None = None
    ) -> None:
        self._generator, self._shape, self._before = generator, port.shape, generator.get_state()
        self.values = (
            self._draw(generator, steps) if into is None else into.random_(generator=generator)
        )

    def _draw(self, generator: torch.Generator, steps: int) -> torch.Tensor:
        seeds = torch.empty((steps, *self._shape), dtype=torch.int64, device=generator.device)
        return seeds.random_(generator=generator)

    def _state_after(self, steps: int) -> torch.Tensor:
        copy = torch.Generator(self._generator.device)
        copy.set_state(self._before)
        self._draw(copy, steps)
        return copy.get_state()

    def keep_only(self, steps: int) -> None:
        """Give back the seeds of the steps that were not taken.

        If another thread has drawn since, they stay spent, or it would get its numbers twice.
        """
        wanted, expected = self._state_after(steps), self._state_after(len(self.values))
        if torch.equal(self._generator.get_state(), expected):
            self._generator.set_state(wanted)
