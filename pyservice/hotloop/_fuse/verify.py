"""Takes a step twice: compiled, on copies, and then eagerly, with the same random draws."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop._errors import HotloopError
from hotloop._fuse import tree
from hotloop._fuse.guards import modes
from hotloop._fuse.library import Library
from hotloop._fuse.memory import storage_id
from hotloop._fuse.optimisers import NewState
from hotloop._fuse.recorder import is_random, tensors_in
from hotloop._fuse.replay import Replay
from hotloop._fuse.trial import first_line

# The share of a tensor's largest value, and of its largest change, that rounding may take.
TOLERANCES = {torch.float32: (1e-4, 1e-2), torch.float64: (1e-9, 1e-6)}


class _Draws(TorchDispatchMode):
    """Gives eager torch the program's random numbers."""

    def __init__(self, draws: Iterator[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws = draws

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(op):
            return op(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        state = generator.get_state()
        result = op(*args, **kwargs)
        generator.set_state(state)
        for tensor in tensors_in(result):
            draw = next(self.draws, None)
            if draw is not None and draw.shape == tensor.shape:
                tensor.copy_(draw)
        return result


def verified_step(library: Library, form: tree.Form, leaves: list[Any]) -> Any:
    new_state = NewState()
    try:
        recording, matched = library.find(form, leaves, modes(), False, new_state)
        replay = Replay(recording, leaves, matched, None)
        bound = recording.fixed | replay.tensors
        real = {name: x for name, x in bound.items() if name in recording.states}
        before = {name: tensor.clone() for name, tensor in real.items()}
        replay.tensors |= {name: tensor.clone() for name, tensor in real.items()}
        draws = [torch.empty(shape, dtype=x, device="cpu") for shape, x in recording.draws]
        replay.tensors |= {f"draw.{index}": draw for index, draw in enumerate(draws)}
        fixed = {name: x for name, x in recording.fixed.items() if name not in real}
        if failure := library.runner(recording, fixed).run(1, replay.tensors):
            replay.rewind(0)
            raise library.failed(failure.message, 0, False)
        # Eager torch makes its own optimiser state, and replaces what the program carries.
        skipped = {storage_id(x[0][x[1]]) for x in new_state.items if torch.is_tensor(x[0][x[1]])}
        carried = {slot.ports[index] for slot in recording.slots for index in slot.carried}
    finally:
        new_state.remove()

    noise: dict[int, torch.Tensor] = {}
    args, kwargs = tree.build(form, iter(leaves))
    with _Draws(iter(draws)), register_optimizer_step_post_hook(lambda x, *_: _mark(x, noise)):
        result = library.function(*args, **kwargs)

    def require(what: str, agrees: bool) -> None:
        if not agrees:
            raise HotloopError(
                f"{library.name}() ({first_line(library.function)}) gives another {what} when "
                "compiled than eagerly. The eager step has been kept. Unless the step is "
                "ill-conditioned (try float64), this is a fault in hotloop: please report it."
            )

    fused = tree.build(recording.result_form, iter(replay.results()))
    require("result", _agree(fused, result))
    for name, tensor in real.items():
        if storage_id(tensor) not in skipped and name not in carried:
            ours, mask = replay.tensors[name], noise.get(storage_id(tensor))
            if mask is not None and mask.shape == ours.shape:
                ours = torch.where(mask, tensor, ours)
            require(f"`{recording.paths.get(name, 'state')}`", _close(ours, tensor, before[name]))
    changed = [(slot, slot.entry.get(slot.key)) for slot in recording.slots if slot.changed]
    # A gradient that cancels, like a bias's before BatchNorm, is the rounding of larger ones.
    grads = [x for slot, x in changed if slot.key == "grad" and torch.is_tensor(x)]
    scale = max(map(_largest, grads), default=0.0)
    for slot, theirs in changed:
        floor = scale if slot.key == "grad" else 0.0
        require(f"`{slot.path}`", _agree(replay.held(slot), theirs, floor))
    return fused


def _mark(optimizer: torch.optim.Optimizer, noise: dict[int, torch.Tensor]) -> None:
    """An adaptive step scales a gradient that is mere rounding up to the learning rate."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    grads = {p: p.grad.to_dense().abs() for p in parameters if p.grad is not None}
    largest = max(map(_largest, grads.values()), default=0.0)
    for parameter, grad in grads.items():
        mask = grad < largest * TOLERANCES[grad.dtype][0]
        for tensor in tensors_in([parameter, *optimizer.state.get(parameter, {}).values()]):
            if not tensor.is_sparse and tensor.shape == mask.shape:
                noise[storage_id(tensor)] = mask


def _largest(x: torch.Tensor) -> float:
    return float(_dense(x).nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _agree(ours: Any, theirs: Any, floor: float = 0.0) -> bool:
    a: list[Any] = []
    b: list[Any] = []
    return tree.flatten(ours, a) == tree.flatten(theirs, b) and all(
        _close(_dense(x), _dense(y), floor=floor) for x, y in zip(a, b, strict=True)
    )


def _dense(leaf: Any) -> torch.Tensor:
    return torch.as_tensor(leaf).detach().to_dense()


def _close(
    ours: torch.Tensor, theirs: torch.Tensor, before: torch.Tensor | None = None, floor: float = 0.0
) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not ours.is_floating_point() or not ours.numel():
        return torch.equal(ours, theirs)
    of_value, of_change = TOLERANCES[ours.dtype]
    allowed = of_value * (10 * _largest(theirs) + 0.1 + floor)
    if before is not None:
        allowed = of_value * (_largest(theirs) + 0.1) / 10 + of_change * _largest(theirs - before)
    return torch.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
