"""Finds the words of memory that describe a tensor, for `words.Words` to watch.

A tensor's Python object points to its `TensorImpl`, which has the sizes and strides, and points to
the storage and to autograd's record. Those are levels 0, 1 and 2. The fields are found in probe
tensors, and then tested against each change that they must show.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host.snapshots import HOOKS
from hotloop._fuse.host.words import IS_SUPPORTED, Words, dict_at, find_attribute, probed_word, word

_MOST_WORDS = 32  # how far a search goes
_MOST_AXES = 5  # torch keeps more elsewhere
# With this flag of Python 3.14, attributes follow the object, after a word that counts them.
_INLINE_VALUES = 1 << 2


class TensorFields:
    """The index of each field. Making one raises `LookupError` if torch's layout is unfamiliar."""

    def __init__(self) -> None:
        probe = _new(3001).as_strided((3, 5, 7), (211, 37, 2), 13)
        impl, storage = probe._cdata, probe.untyped_storage()
        self._impl = _holding(id(probe), impl)
        self._hooks = [_found(find_attribute(_new(), x, [OrderedDict()])) for x in HOOKS]
        self._storage = _holding(impl, storage._cdata)
        self._sizes = _holding(impl, 5, self._storage) - 1
        self._strides = _holding(impl, 211, self._sizes)
        offset = _holding(impl, 13, self._strides)
        keys = _holding(impl, torch._C._dispatch_keys(probe).raw_repr(), offset)
        self._rest = [self._storage, self._sizes - 1, offset, *range(offset + 2, keys + 1)]
        data = _holding(storage._cdata, storage.data_ptr())
        self._data = range(data, _holding(storage._cdata, storage.nbytes(), data) + 1)
        self._autograd = _changing(_new, lambda x: x._cdata, torch.Tensor.requires_grad_)
        self._grad = self._in_autograd(lambda x: setattr(x, "grad", _new()))
        autograd = probed_word((probe := _learning())._cdata, self._autograd)
        self._no_grad, probe.grad = probed_word(autograd, self._grad), (grad := _new())
        if probed_word(autograd, self._grad) != grad._cdata:
            raise LookupError
        self._learning = [
            self._in_autograd(torch.Tensor.requires_grad_),
            self._in_autograd(_give_history),
        ]
        self._extras = [_found(dict_at(torch.Tensor)), torch.Tensor.__weakrefoffset__ // 8]
        if torch.Tensor.__flags__ & _INLINE_VALUES:
            self._extras.append(torch.Tensor.__basicsize__ // 8)

    def _in_autograd(self, change: Callable[[torch.Tensor], object]) -> int:
        return _changing(_once_learnt, lambda x: probed_word(x._cdata, self._autograd), change)

    def add(self, words: Words, tensor: torch.Tensor) -> bool:
        """Watch a tensor's memory, layout, `requires_grad` and lack of hooks, if that can be."""
        if (
            type(tensor) not in (torch.Tensor, torch.nn.Parameter)
            or tensor.layout != torch.strided
            or not tensor.is_cpu
            or (axes := tensor.dim()) > _MOST_AXES
            or tensor._is_view()  # whether it requires gradients depends on its base
            or not torch._C._has_storage(tensor)
            or any(word(id(tensor), x) for x in self._hooks)
        ):
            return False
        impl = tensor._cdata
        words.keep(tensor)
        words.watch(id(tensor), [1, self._impl, *self._hooks])
        words.watch(impl, [self._autograd, *self._rest], 1)
        words.watch(impl, [x + i for x in (self._sizes, self._strides) for i in range(axes)], 1)
        words.watch(word(impl, self._storage), self._data, 2)
        if autograd := word(impl, self._autograd):
            words.watch(autograd, self._learning, 2)
        return True

    def add_users(self, words: Words, tensor: torch.Tensor) -> bool:
        """Like `add`, and also watch for any new reference to a tensor or to its memory."""
        if not self.add(words, tensor):
            return False
        words.watch(id(tensor), [0, *self._extras])
        words.watch(tensor._cdata, range(1, self._storage), 1)
        words.watch(word(tensor._cdata, self._storage), range(1, self._data.start), 2)
        return True

    def add_lack_of_grad(self, words: Words, tensor: torch.Tensor) -> None:
        """Require that a tensor which `add` has taken has no gradient."""
        if autograd := word(tensor._cdata, self._autograd):
            words.expect(autograd, self._grad, self._no_grad, 2)

    def expect_grad(self, words: Words, parameter: torch.Tensor, grad: torch.Tensor) -> bool:
        """Require that `parameter.grad` is `grad`."""
        if not (autograd := word(parameter._cdata, self._autograd)):
            return False
        words.keep(parameter)
        words.watch(id(parameter), [self._impl])
        words.watch(parameter._cdata, [self._autograd], 1)
        words.expect(autograd, self._grad, grad._cdata, 2)
        return True


@functools.cache
def tensor_fields() -> TensorFields | None:
    """Return the fields, or `None` if they fail to show any change that they should."""
    if not IS_SUPPORTED:
        return None
    try:
        with (
            torch_function_off(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableFuncTorch(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            fields = TensorFields()
            shows_changes = all(_shows(fields.add, *x) for x in _CHANGES)
            shows_users = all(_shows(fields.add_users, _new, x) for x in _USES)
    except (LookupError, AttributeError, RuntimeError, TypeError):
        return None
    return fields if shows_changes and shows_users else None


def _shows(
    add: Callable[[Words, torch.Tensor], bool],
    make: Callable[[], torch.Tensor],
    change: Callable[[Any], object],
) -> bool:
    words, tensor = Words(), make()
    if not add(words, tensor) or not (holds := words.check())():
        return False
    _kept = change(tensor)
    return not holds()


def _new(*shape: int) -> torch.Tensor:
    return torch.zeros(shape or (2, 2), dtype=torch.float32, device="cpu")


def _learning() -> torch.Tensor:
    return _new().requires_grad_()


def _once_learnt() -> torch.Tensor:
    return _learning().requires_grad_(False)


def _give_history(tensor: torch.Tensor) -> None:
    tensor.add_(_learning())


def _found(index: int | None) -> int:
    if index is None:
        raise LookupError
    return index


def _holding(address: int, value: int, start: int = 1) -> int:
    """Return the first word that holds `value`."""
    found = (i for i in range(start, _MOST_WORDS) if probed_word(address, i) == value)
    return _found(next(found, None))


def _changing(
    make: Callable[[], torch.Tensor],
    address: Callable[[torch.Tensor], int],
    change: Callable[[torch.Tensor], object],
) -> int:
    """Return the first word that `change` changes."""
    for index in range(1, _MOST_WORDS):
        before = probed_word(address(tensor := make()), index)
        change(tensor)
        if probed_word(address(tensor), index) != before:
            return index
    raise LookupError


def _as_data(view: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], None]:
    return lambda x: setattr(x, "data", view(x.data))


_CHANGES: list[tuple[Callable[[], torch.Tensor], Callable[[Any], object]]] = [
    (_new, _as_data(torch.clone)),
    (_new, _as_data(torch.t)),
    (_new, _as_data(lambda x: x[:1])),
    (_new, _as_data(lambda x: x[..., None])),
    (_new, _as_data(lambda x: x.view(torch.int32))),
    (_new, _as_data(torch._neg_view)),
    (lambda: _new(4).resize_(2), lambda x: x.as_strided_((2,), (1,), 1)),
    (_new, lambda x: x.untyped_storage().resize_(4096)),
    (_new, torch.Tensor.requires_grad_),
    (_once_learnt, torch.Tensor.requires_grad_),
    (_once_learnt, _give_history),
    (_learning, lambda x: x.requires_grad_(False)),
    (_learning, lambda x: x.register_hook(_give_history)),
    (_learning, lambda x: x.register_post_accumulate_grad_hook(_give_history)),
]
_USES: list[Callable[[Any], object]] = [
    *(lambda x: x, weakref.ref, torch.Tensor.detach, torch.Tensor.untyped_storage),
    *(lambda x: x[0], lambda x: x.numpy(), lambda x: setattr(x, "note", 1)),
    lambda x: x * _learning(),  # autograd saves it
    lambda x: x.__dlpack__(),
]
