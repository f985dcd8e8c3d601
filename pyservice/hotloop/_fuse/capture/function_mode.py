"""Sees the calls of torch's Python API that a dispatch mode would see too late, or never.

These are the ways out of torch, such as `.item()` and `.numpy()`, calls whose arguments hold
proxies, and functions that read a tensor's memory without dispatching an operation.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from hotloop._fuse.capture import dynamic_indices, kernels, packing, recurrent
from hotloop._fuse.capture.aten import tensors_in
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.expansions import expanded
from hotloop._fuse.host.native_calls import OUTSIDE, READ
from hotloop._fuse.host.numbers import Item, Number, Symbol, dtype_for, is_proxy, resolve
from hotloop._fuse.host.values import first_host_value, settled
from hotloop._fuse.refusal import EffectError, RefusalError
from hotloop._fuse.source import caller, origin
from hotloop._fuse.tree import Proxy

_COPIES = ("numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__")
# These read their arguments' memory without dispatching anything.
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
_PEEKING = ("ctc_loss",)
_PACKING: dict[str, Any] = {
    "_pack_padded_sequence": packing.pack,
    "_pad_packed_sequence": packing.pad,
}
_ADDRESSES = ("data_ptr", "untyped_storage", "storage", "apply_", "map_", "map2_")
_TEXT: dict[str, Any] = {"__repr__": repr, "__format__": format}
_READS = {"__float__": "float", "__int__": "int", "__index__": None, "__complex__": None}


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self._strided = recorder, dynamic_indices.StridedCopies()

    @contextlib.contextmanager
    def everywhere(self) -> Iterator[None]:
        """Enter the mode, also for backward hooks: torch leaves it while it handles backward()."""
        autograd: Any = torch.autograd
        original, thread = autograd._engine_run_backward, threading.get_ident()

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                self.recorder.tracer.note_backward()
            with self if threading.get_ident() == thread else contextlib.nullcontext():
                return original(*args, **kwargs)

        try:
            autograd._engine_run_backward = run_backward
            with self:
                yield
        finally:
            autograd._engine_run_backward = original

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.recorder.blockers is None:
            return self._call(func, types, args, kwargs or {})
        try:
            return self._call(func, types, args, kwargs or {})
        except EffectError as error:  # to look for more blockers, a copy of the real value will do
            self.recorder.note_blocker(error)
            if any(issubclass(type(x), Proxy) for x in args):
                raise
            with self.recorder.unrecorded(), _disable_current_modes():
                copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
                return func(*copies, **kwargs or {})

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        name = getattr(func, "__name__", "")
        if first_host_value((*args, *kwargs.values())) is not None:
            if name in _CONSTRUCTORS and not name.startswith("new"):
                return recorder.calls.now(func, *args, **kwargs)
            args, kwargs = settled(args), {key: settled(x) for key, x in kwargs.items()}
        if _touches_gradients(func, name):
            recorder.tracer.note_work()
        if self._strided.unused:
            self._strided.note_use(name, [*args, *kwargs.values()])
        if (result := recorder.prefixes.handle(self._record, func, args, kwargs)) is not None:
            return result
        if name in recurrent.NAMES and (layers := recurrent.layers(recorder, func, args, kwargs)):
            return layers
        if name in _PACKING:
            return _PACKING[name](recorder, *args, **kwargs)
        if any(isinstance(x, packing.StandIn) for x in tensors_in([*args, *kwargs.values()])):
            return packing.use(recorder, func, args, kwargs)
        if (result := expanded(name, args, kwargs)) is not None:
            return result[0]
        if name in _CONSTRUCTORS and (made := _assembled(name, args, kwargs)) is not None:
            return made
        if name in ("tensor", "as_tensor") and args and _is_plain_symbol(args[0]):
            return _number(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], torch.Tensor):
            args = (args[0], _with_tensors_for_lists(args[1]), *args[2:])
            if (found := dynamic_indices.find(recorder, args[0], args[1])) is not None:
                if name == "__getitem__":
                    return dynamic_indices.read(recorder, args[0], found, self._strided)
                return dynamic_indices.assign(recorder, args[0], found, args[2])
            args = (*args[:2], *map(dynamic_indices.as_value, args[2:]))
        if any(issubclass(x, Number) for x in types) or any(
            map(is_proxy, (*args, *kwargs.values()))
        ):
            args, kwargs = resolve(func, args, kwargs)
        if name == "__get__" and func.__self__ is torch.Tensor.data:
            recorder.memory.used.add(id(args[0]))
        elif name == "__get__" and func.__self__ is torch.Tensor._version and _called_by_user():
            recorder.tracer.refuse(RefusalError("reads a tensor's _version", OUTSIDE))
        elif name == "item" and args[0].numel() == 1:
            return Item(recorder, args[0].detach().reshape(()).clone())
        elif name in _READS and not recorder.may_read(args[0]):
            recorder.refuse_read(_READS[name])
        elif _peeks(name, args, kwargs):
            recorder.refuse_read()
        elif name in ("__bool__", "is_nonzero"):
            return self._test(func, args)
        elif name in ("equal", "allclose") and not recorder.may_read(*args[:2]):
            return self._compare(name, *args, **kwargs)
        elif name in _TEXT:
            if marker := recorder.calls.text(_TEXT[name], *args):
                return marker
            recorder.tracer.refuse(EffectError("turns a tensor into text", OUTSIDE))
        elif name in _COPIES or (name in _ADDRESSES and _called_by_user()):
            if name in ("numpy", "tolist") and _called_by_user() and self._is_computed(args[0]):
                return self._take_out(func, args[0], kwargs)
            what = f"takes a tensor's values out of torch with .{name}()"
            recorder.tracer.refuse(EffectError(what, READ))
        elif name == "masked_select" and len(args) == 2 and recorder.may_read(args[1]):
            tensor, mask = torch.broadcast_tensors(*args)  # type: ignore[no-untyped-call]
            return tensor.flatten()[mask.flatten()]
        elif name == "one_hot":
            return self._one_hot(*args, **kwargs)
        elif func is torch.nn.functional.embedding and kwargs.get("sparse"):
            return _sparse_embedding(*args, **kwargs)
        if name not in ("__get__", "__set__") and not kernels.are_plain():
            with kernels.plain():  # the step has chosen kernels itself, as by `sdpa_kernel`
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _record(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(func, (), args, kwargs)

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        """An array of other memory may be meant to write to it, which a copy wouldn't."""
        with self.recorder.unrecorded():
            memory = self.recorder.memory
            return memory.is_work(tensor) or memory.block(tensor).kind == "made"

    def _take_out(self, func: Any, tensor: torch.Tensor, options: dict[str, Any]) -> Any:
        is_array = func.__name__ == "numpy"
        if is_array and tensor.requires_grad and torch.is_grad_enabled() and not options:
            raise RuntimeError("Can't call numpy() on a tensor that requires grad.")
        values = self.recorder.calls.lazy(_taken_out, func, tensor, **options)
        if is_array and not tensor.dim():
            object.__setattr__(values, "_scalar", tensor.detach().clone())
        return values

    def _test(self, func: Any, args: Any) -> Any:
        self.recorder.branches.is_testing = True
        try:
            return func(*args)
        finally:
            self.recorder.branches.is_testing = False

    def _compare(self, name: str, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.equal` and `torch.allclose` are branches too."""
        if name == "equal" and a.shape != b.shape:
            return False
        each = a == b if name == "equal" else torch.isclose(a, b, *args, **kwargs)
        return self._test(bool, [each.all()])

    def _one_hot(self, tensor: Any = None, num_classes: int = -1, **named: Any) -> Any:
        """`one_hot` with a run-time check. torch's own reads the classes into Python."""
        tensor = named.get("input", tensor)
        if tensor.dtype != torch.int64:
            raise RuntimeError("one_hot takes a tensor of int64")
        if num_classes < 0:
            what = "lets the data decide one_hot's width"
            self.recorder.tracer.refuse(RefusalError(what, "Pass num_classes."))
        valid = ((tensor >= 0) & (tensor < num_classes)).all()
        torch._assert_async(valid, "A class of one_hot is out of range")
        return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _touches_gradients(func: Any, name: str) -> bool:
    """Whether it is a call that dispatches no operation, but that a program depends on."""
    if name in ("__get__", "__set__"):
        return func.__self__.__name__ in ("grad", "data") or name == "__set__"
    return name in ("requires_grad_", "register_hook", "retain_grad")


def _taken_out(func: Any, tensor: torch.Tensor, **options: Any) -> object:
    """The host gets a copy of the tensor, so an array of it must not seem to write to that."""
    values = func(tensor, **options)
    if isinstance(values, np.ndarray):
        values.flags.writeable = False
    return values


def _holds_values(data: object) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_values, data))
    return isinstance(data, torch.Tensor) or type(data) is Item


def _peeks(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether the call would read a tensor's values unseen, and so bake them in."""
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(x, list | tuple) and _holds_values(x) for x in indices)
    if name == "tensor_split":
        return _holds_values([*args[1:], kwargs.get("tensor_indices_or_sections")])
    return name in _PEEKING


def _assembled(name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Build `torch.tensor([a, b])` of tensors or items by stacking: torch would copy the values."""
    like, rest = (args[0], args[1:]) if name.startswith("new") else (None, args)
    data = rest[0] if rest else kwargs.get("data", kwargs.get("obj"))
    has_symbols = isinstance(data, list | tuple) and Symbol in map(type, data)
    if isinstance(data, torch.Tensor) or not (has_symbols or _holds_values(data)):
        return None

    def convert(item: object, dtype: torch.dtype | None) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([convert(x, dtype).to(device) for x in item])
        if isinstance(item, torch.Tensor):
            return item.detach().reshape(()).to(dtype or item.dtype)
        dtype = dtype or (torch.get_default_dtype() if isinstance(item, float) else None)
        if is_proxy(item):
            return item._as_tensor(dtype or dtype_for(item.__class__)).clone()
        return torch.tensor(item, dtype=dtype)

    device = kwargs.get("device") or (torch.get_default_device() if like is None else like.device)
    dtype = kwargs.get("dtype") or (rest[1] if rest[1:] else None if like is None else like.dtype)
    return convert(data, dtype).to(device).requires_grad_(bool(kwargs.get("requires_grad")))


def _with_tensors_for_lists(index: object) -> object:
    """Make a tensor of a list of changing positions, which would otherwise each be guarded."""
    if type(index) is tuple:
        return tuple(_with_tensors_for_lists(x) if type(x) is list else x for x in index)
    if type(index) is list and Symbol in map(type, index):
        kinds = {x._kind if type(x) is Symbol else type(x) for x in index}
        return _assembled("tensor", [index], {}) if kinds <= {int, np.int64} else index
    return index


def _is_plain_symbol(value: object) -> bool:
    return type(value) is Symbol and value._kind in (int, float)


def _number(symbol: Symbol, **options: Any) -> torch.Tensor:
    """Build `torch.tensor(x)` of a number that changes between calls."""
    like = torch.tensor(symbol._value, **options)
    made = symbol._as_tensor(dtype_for(symbol._kind)).to(like, copy=True)
    return made.requires_grad_(like.requires_grad)


def _called_by_user() -> bool:
    return origin(caller().f_code.co_filename) != "torch"


def _sparse_embedding(ids: torch.Tensor, table: torch.Tensor, **options: Any) -> torch.Tensor:
    """torch drops the padding's rows from a sparse gradient. Zeroing them keeps its shape."""
    padding = options.pop("padding_idx", None)
    rows = torch.nn.functional.embedding(ids, table, **options)
    if padding is None:
        return rows
    return torch.where((ids == padding % len(table)).unsqueeze(-1), rows.detach(), rows)


@contextlib.contextmanager
def symbolic_bounds(recorder: Recorder) -> Iterator[None]:
    """Let `torch.randint` and `torch.randperm` take a symbol, such as a buffer's fill.

    Their parsers would refuse it, or read its value and so make that a guard.
    """
    original: Any = torch.randint
    permutation: Any = torch.randperm
    thread = threading.get_ident()

    def randint(*args: Any, **kwargs: Any) -> Any:
        count = len(args) - ("size" not in kwargs)
        names = ("low", "high") if count == 2 or "high" in kwargs else ("high",)
        named = dict(zip(names, args[:count], strict=False))
        named |= {key: kwargs.pop(key) for key in ("low", "high") if key in kwargs}
        symbols = {key: x for key, x in named.items() if type(x) is Symbol}
        bounds = [named[key] for key in ("low", "high") if key in named]
        if threading.get_ident() != thread or not symbols:
            return original(*bounds, *args[count:], **kwargs)
        if not named.get("low", 0) < named["high"]:
            raise RuntimeError("randint expects low to be less than high")
        recorder.bounds = symbols
        try:
            bounds = [x._value if type(x) is Symbol else x for x in bounds]
            return original(*bounds, *args[count:], **kwargs)
        finally:
            recorder.bounds = {}

    def randperm(n: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or type(n) is not Symbol:
            return permutation(n, **kwargs)
        return torch.overrides.handle_torch_function(permutation, (n,), n, **kwargs)

    try:
        torch.randint, torch.randperm = randint, randperm
        yield
    finally:
        torch.randint, torch.randperm = original, permutation
