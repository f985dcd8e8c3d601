"""Records a step of one of torch's optimisers as a call of the Julia package's rule for it.

torch's `step` runs as usual, with its hooks, its closure and any subclass around it. Only its loop
over the parameter groups is taken over, since its arithmetic reads the step count into Python.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import optim
from torch.utils._python_dispatch import _disable_current_modes

from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.hints import SETTINGS
from hotloop._fuse.capture.memory import Block
from hotloop._fuse.capture.result import OptimiserTrace
from hotloop._fuse.graph import Value
from hotloop._fuse.host.numbers import Item, formula_of
from hotloop._fuse.host.snapshots import MISSING, DictSnapshot, Location
from hotloop._fuse.host.values import HostValue
from hotloop._fuse.refusal import RefusalError
from hotloop._fuse.source import here

KINDS = (optim.SGD, optim.AdamW, optim.Adam, optim.RMSprop, optim.Adagrad, optim.SparseAdam)
_REFUSED = {
    "LBFGS": "whose line search takes a number of steps that depends on the data",
    "Muon": "which computes in bfloat16",
}
_DROPPED_AT_ZERO = ("weight_decay", "momentum", "dampening", "lr_decay")
# AdamW may inherit Adam's step, and is then told apart by an option.
_STEPS = {inspect.unwrap(kind.step).__code__: kind for kind in KINDS}


class PendingState:
    """Optimiser state that a recording has created. It is removed if the step is not taken."""

    def __init__(self) -> None:
        self.items: list[tuple[dict[Any, Any], object, object]] = []

    def put(self, mapping: dict[Any, Any], key: object, value: object) -> None:
        self.items.append((mapping, key, mapping.get(key, MISSING)))
        mapping[key] = value

    def has(self, mapping: dict[Any, Any], key: str) -> bool:
        return any(owner is mapping and name == key for owner, name, _ in self.items)

    def remove(self) -> None:
        for mapping, key, before in reversed(self.items):
            if before is MISSING:
                mapping.pop(key, None)
            else:
                mapping[key] = before
        self.items.clear()


class _Groups(list[dict[str, Any]]):
    """An optimiser's `param_groups`, which records the step when torch's own loop asks for it."""

    owner: OptimiserRecorder
    optimizer: optim.Optimizer

    def __iter__(self) -> Iterator[dict[str, Any]]:
        kind = _STEPS.get(sys._getframe(1).f_code)
        if kind is None or threading.get_ident() != self.owner.thread:
            return super().__iter__()
        self.owner.settle(self.optimizer)
        with self.owner.recorder.unrecorded(), _disable_current_modes():
            self.owner.record(kind, self.optimizer)
        return iter(())


class OptimiserRecorder:
    """`on_step` is told of each optimiser's step, with its number."""

    def __init__(
        self, recorder: Recorder, pending: PendingState, on_step: Callable[[int], None]
    ) -> None:
        self._on_step, self._taken = on_step, 0
        self.recorder, self.pending, self.thread = recorder, pending, threading.get_ident()
        self.counters: list[Location] = []  # SparseAdam counts in a Python int
        self._steps: list[str] = []
        self._unknown: list[str] = []
        self._equal_counts: dict[tuple[int, float, torch.dtype], tuple[Value, list[Block]]] = {}
        self._settled: dict[int, object] = {}
        self._originals: dict[optim.Optimizer, list[dict[str, Any]]] = {}

    def finish(self) -> OptimiserTrace:
        groups = (blocks for _, blocks in self._equal_counts.values())
        counts = tuple(tuple(map(Block.tensor, blocks)) for blocks in groups)
        return OptimiserTrace(tuple(self._steps), tuple(self._unknown), counts)

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Hear of each optimiser's `step` as it begins.

        The table of hooks is replaced, not changed, since another thread may be looping over it.
        """
        module: Any = sys.modules["torch.optim.optimizer"]
        hooks = module._global_optimizer_pre_hooks
        try:
            module._global_optimizer_pre_hooks = OrderedDict({-1: self._before, **hooks})
            yield
        finally:
            module._global_optimizer_pre_hooks = hooks

    def release(self) -> None:
        """Give each optimiser its own list of groups back."""
        for optimizer, groups in self._originals.items():
            if type(optimizer.param_groups) is _Groups:
                groups[:] = optimizer.param_groups
                optimizer.param_groups = groups

    def _before(self, optimizer: optim.Optimizer, args: object, kwargs: object) -> None:
        if threading.get_ident() != self.thread:
            return
        self.recorder.tracer.note_work()
        self._taken += 1
        self._on_step(self._taken)
        if optimizer in self._originals:
            return
        with self.recorder.unrecorded():
            if (name := type(optimizer).__name__) in _REFUSED:
                raise RefusalError(f"steps {name}, {_REFUSED[name]}", "Step it outside fuse.")
            kind = next((x for x in KINDS if isinstance(optimizer, x)), None)
            own = getattr(type(optimizer), "_init_group", None)
            walk = self.recorder.walk
            # Any other is recorded as the tensor operations that it performs, if it can be.
            if kind is None or own is not getattr(kind, "_init_group", None):
                self._unknown.append(type(optimizer).__name__)
            elif id(optimizer) in walk.seen:
                walk.learn(["state", "param_groups"], by_torch=True)
                groups = _Groups(optimizer.param_groups)
                groups.owner, groups.optimizer = self, optimizer
                self._originals[optimizer] = optimizer.param_groups
                optimizer.param_groups = groups

    def settle(self, optimizer: optim.Optimizer) -> None:
        """Ask the host for the settings that one of its calls may have changed."""
        for group in list.__iter__(optimizer.param_groups):
            for value in group.values():
                if type(value) is HostValue and id(value) not in self._settled:
                    self._settled[id(value)] = self.recorder.calls.now(tuple, [value])[0]

    def record(self, kind: type, optimizer: optim.Optimizer) -> None:
        """Add one step to the graph. The real parameters and state stay as they are."""
        memory, graph, place = self.recorder.memory, self.recorder.graph, here()
        graph.place, count = f"{place.file}:{place.line}", 0
        for group in optimizer.param_groups:
            if group.get("differentiable"):
                raise RefusalError("steps a differentiable optimiser", "Pass differentiable=False.")
            options = {key: self._option(key, x) for key, x in group.items() if key != "params"}
            tracer = self.recorder.tracer
            tracer.last_read |= {(id(group), key): tracer.host_call for key in options}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                _require_layout(kind, parameter.grad, options)
                memory.used.update((id(parameter), id(parameter.grad)))
                keys = _state_keys(kind, options)
                state = self._state(kind, optimizer, group, parameter, keys)
                before = {key: self._read(optimizer, state, key) for key in keys}
                if kind is optim.SGD and self._starts(state, options):
                    before["started"] = graph.full((), False, torch.bool)
                value, grad = memory.read(parameter), memory.read(parameter.grad)
                value, after = graph.optimise(kind.__name__, value, grad, before, options)
                memory.write(parameter, value)
                torch.autograd.graph.increment_version(parameter)
                for key in keys:
                    self._write(state, key, after[key])
                count += 1
        self._steps.append(f"{type(optimizer).__name__} on {count} parameters ({graph.place})")

    def _starts(self, state: dict[str, Any], options: dict[str, Any]) -> bool:
        """Whether this is the step on which SGD copies the gradient, undamped, to its buffer."""
        if type(options["dampening"]) is int or not self.pending.has(state, "momentum_buffer"):
            return False
        return not self.recorder.memory.block(state["momentum_buffer"]).written

    def _option(self, key: str, value: Any) -> Any:
        """Make a numeric setting an input, so that a schedule never changes the program."""
        value = self._settled.get(id(value), value)
        if key not in SETTINGS:
            return value
        if type(value) in (tuple, list):
            return tuple(self._option(key, x) for x in value)
        if type(value) is Item:
            value = value._tensor
        if isinstance(value, torch.Tensor):
            self.recorder.memory.used.add(id(value))
            return self.recorder.graph.cast(
                self.recorder.memory.read(value.view(())), torch.float64
            )
        if key in _DROPPED_AT_ZERO and value == 0:
            return 0
        return self.recorder.number(formula_of(value), torch.float64)

    def _state(
        self,
        kind: type,
        optimizer: optim.Optimizer,
        group: dict[str, Any],
        parameter: torch.Tensor,
        keys: list[str],
    ) -> dict[str, Any]:
        """Return a parameter's state, with what is missing made as torch's first step would."""

        def put(mapping: dict[Any, Any], key: object, value: object) -> None:
            self.pending.put(mapping, key, value)
            self.recorder.walk.accept(mapping, key)

        if keys and parameter not in optimizer.state:
            put(optimizer.state, parameter, {})
        state: dict[str, Any] = optimizer.state.get(parameter, {})
        for key in keys:
            if state.get(key) is not None:
                continue
            if key != "step":
                start = optimizer.defaults["initial_accumulator_value"] if key == "sum" else 0
                put(state, key, torch.full_like(parameter, start, requires_grad=False))
            elif kind is optim.SparseAdam:
                put(state, key, 0)
            else:
                wide = torch.get_default_dtype() == torch.float64 and not group.get("fused")
                device = (
                    parameter.device if group.get("capturable") or group.get("fused") else "cpu"
                )
                dtype = torch.float64 if wide else torch.float32
                put(state, key, torch.zeros((), dtype=dtype, device=device))
        return state

    def _read(self, optimizer: optim.Optimizer, state: dict[str, Any], key: str) -> Any:
        memory, value = self.recorder.memory, state[key]
        if type(value) is Item:
            return memory.read(value._tensor)
        if not isinstance(value, torch.Tensor):
            snapshot = DictSnapshot(state, "optimizer.state[...]", None, None)
            self.counters.append(Location(snapshot, key))
            return self.recorder.graph.full((), 0, torch.int64)
        if key == "step" and value.is_cpu and not memory.knows(value):
            # Reading one count for all lets the bias corrections be computed once.
            block, alike = memory.block(value), (id(optimizer), value.item(), value.dtype)
            if block.shape == ():
                block.value, group = self._equal_counts.setdefault(alike, (memory.whole(block), []))
                group.append(block)
        return memory.read(value)

    def _write(self, state: dict[str, Any], key: str, value: Value) -> None:
        if isinstance(state[key], torch.Tensor):
            self.recorder.memory.write(state[key], value)
        elif type(state[key]) is Item:
            count = torch.zeros((), dtype=value.dtype, device="cpu")
            self.recorder.memory.define(count, value)
            state[key] = Item(self.recorder, count)


def advise(refusal: RefusalError, optimisers: OptimiserTrace) -> RefusalError:
    """Add to a refusal that an optimiser with no rule may be its cause."""
    if optimisers.unknown:
        names = ", ".join(kind.__name__ for kind in KINDS)
        refusal.remedy = (
            f"If the cause is {optimisers.unknown[0]}, use one of {names}. Otherwise: "
            f"{refusal.remedy}"
        )
    return refusal


def _require_layout(kind: type, grad: torch.Tensor, options: dict[str, Any]) -> None:
    if grad.is_sparse and kind not in (optim.SGD, optim.Adagrad, optim.SparseAdam):
        raise RuntimeError(f"{kind.__name__} does not support sparse gradients")
    if kind is optim.SparseAdam and not grad.is_sparse:
        raise RuntimeError("SparseAdam does not support dense gradients")
    if grad.is_sparse and type(options.get("weight_decay", 0)) is not int:
        raise RuntimeError("weight_decay is not compatible with sparse gradients")


def _state_keys(kind: type, options: dict[str, Any]) -> list[str]:
    """Name the state that a step needs, in torch's order. An option that is an int is a zero."""
    momentum = ["momentum_buffer"] * (type(options.get("momentum", 0)) is not int)
    if kind is optim.SGD:
        return momentum
    if kind is optim.RMSprop:
        return ["step", "square_avg", *momentum, *["grad_avg"] * bool(options["centered"])]
    if kind is optim.Adagrad:
        return ["step", "sum"]
    return ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(options.get("amsgrad"))]
