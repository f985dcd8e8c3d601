"""The first axis of `run`'s arguments and results, which counts the steps.

Tensors in plain containers are divided along it. So are those in a class that is registered with
torch's pytrees, such as a TensorDict. Any other object goes whole to every step.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import SUPPORTED_NODES

from hotloop import _settings
from hotloop._each import Each
from hotloop._errors import HotloopError, InputError, InputTypeError
from hotloop._fuse import tree
from hotloop._fuse.host.numbers import Item, Symbol, plain
from hotloop._fuse.source import is_library, warn

MAX_STEPS = 2**31 - 1
_SEARCH_DEPTH = 4  # how far inside an unknown object to look for a stack of batches
_USE_A_DICT = "Pass its tensors in a dict, a tuple or a dataclass."


def require_no_arrays(spec: tree.Spec) -> None:
    if any(isinstance(value, np.ndarray) for value in tree.objects(spec)):
        raise InputTypeError(
            "A fused function takes tensors, not NumPy arrays. Convert the argument with "
            "torch.as_tensor before the call."
        )


def divide(
    args: tuple[object, ...], kwargs: dict[str, object], steps: int | None
) -> tuple[tree.Flat, int, list[object]]:
    """Return one step's spec with all the steps' leaves, their number, and the containers."""
    (spec, leaves), opened = tree.of_call(args, kwargs)
    require_no_arrays(spec)
    objects = list(tree.objects(spec))
    if any(isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter) for x in objects):
        raise InputError("run() can't divide a tensor that requires grad. Pass it detached.")
    containers = [(x, held) for x in objects if is_container(x) and (held := _tensors(x))]
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    lengths = [len(x.values) for x in objects if type(x) is Each]
    if steps is not None:
        lengths.append(_settings.whole("steps", steps, 1, MAX_STEPS))
    if not tensors and not lengths:
        tensors = [x for _, held in containers for x in held]
        if not tensors:
            raise _nothing_to_count(objects)
    count = _count_steps(tensors, lengths)

    step_specs = {}
    for value, held in containers:
        if all(x.shape[:1] == (count,) for x in held):
            step_specs[id(value)] = _spec_of_one_step(value)
        else:
            warn(
                f"run() gives each of its {count} steps the whole {type(value).__name__}, since "
                "its first axis has another length. If that is meant, bind it to the function with "
                "functools.partial."
            )
    whole = {id(x): x for x in objects if id(x) not in step_specs}
    for value in whole.values():
        _require_no_stack(value, count)
    if step_specs:
        (_, leaves), opened = tree.of_call(args, kwargs, lambda x: id(x) not in whole)
        spec = tree.replace(
            spec, lambda x: step_specs.get(id(x.value)) if type(x) is tree.Opaque else None
        )
    return tree.Flat(spec, leaves), count, opened


def _count_steps(tensors: list[torch.Tensor], others: list[int]) -> int:
    lengths = {*others, *(x.shape[0] if x.dim() else None for x in tensors)}
    count = lengths.pop() if len(lengths) == 1 else None
    if not count:
        also = "".join(f" and steps={x}" for x in others)
        raise InputError(
            f"run() got tensors of shapes {[tuple(x.shape) for x in tensors]}{also}, "
            "but each must have a first axis with one entry per step, and at least one. "
            "Use torch.stack on a list of batches, and expand() on a tensor that stays the same."
        )
    return count


def is_container(value: object) -> bool:
    """A deque is registered too, but as an argument it is state, and no batch."""
    return type(value) in SUPPORTED_NODES and not is_library(type(value).__module__)


def _opened(container: object) -> tree.Flat:
    leaves: list[tree.Leaf] = []
    return tree.Flat(tree.flatten(container, leaves, [], lambda _: True), leaves)


def _tensors(container: object) -> list[torch.Tensor]:
    return [x for x in _opened(container).leaves if isinstance(x, torch.Tensor)]


def holds_its_tensors(container: object) -> bool:
    """Whether taking it apart gives its own tensors, and not copies in which a write is lost."""
    return all(map(operator.is_, _tensors(container), _tensors(container)))


def _spec_of_one_step(stack: Any) -> tree.Spec:
    """A container may know its own shape, as a TensorDict does. Then only it can give a step's."""
    if not holds_its_tensors(stack):
        name = type(stack).__name__
        raise InputError(f"run() can't divide a {name}, which is a view of another. {_USE_A_DICT}")
    whole = _opened(stack).spec
    try:
        first = stack[0]
    except (TypeError, LookupError):
        return whole
    if type(first) is not type(stack):
        return whole
    if _outline(spec := _opened(first).spec) != _outline(whole):
        raise InputError(
            f"run() can't divide this {type(stack).__name__} into steps, since it holds more than "
            f"one stacked tensor under each key. {_USE_A_DICT}"
        )
    return spec


def _outline(spec: tree.Spec) -> object:
    """Return a spec without its containers' keys and contexts."""
    if isinstance(spec, tuple) and len(spec) == 3:
        return spec[0], list(map(_outline, spec[2]))
    return spec


def _shapes_inside(value: object, depth: int = _SEARCH_DEPTH) -> Iterator[tuple[int, ...]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim:
            yield tuple(value.shape)
    elif depth and not callable(value) and not isinstance(value, ModuleType):
        for inner in gc.get_referents(value):
            yield from _shapes_inside(inner, depth - 1)


def _require_no_stack(value: object, steps: int) -> None:
    """Refuse an object that looks like a stack of batches, since each step would get all of it."""
    if isinstance(value, torch.Tensor | torch.optim.Optimizer | Each):
        return
    shapes = _shapes_inside(value)
    if next(shapes, (0,))[0] == steps and all(x[0] == steps for x in shapes):
        raise InputError(
            f"run() can't divide a {type(value).__name__} into steps, though its tensors have a "
            f"first axis of {steps}. {_USE_A_DICT} If every step should get all of it, bind it to "
            "the function with functools.partial."
        )


def _nothing_to_count(objects: list[object]) -> InputError:
    text = "run() has no tensor whose first axis counts the steps."
    for value in objects:
        if not isinstance(value, torch.Tensor) and any(_shapes_inside(value)):
            return InputError(
                f"{text} It can't divide a {type(value).__name__}, which every step would get "
                f"whole. If that holds the batches: {_USE_A_DICT}"
            )
    return InputError(f"{text} Pass steps= if the step finds its own batch.")


def join(parts: Sequence[tree.Flat], steps: int) -> object:
    """Make one result of the stacked results of consecutive stretches of steps."""
    columns: list[Any] = parts[0].leaves
    spec = parts[0].spec
    if len(parts) > 1:
        stretches: list[Any] = [part.leaves for part in parts]
        shapes = {tuple(x.shape[1:] for x in leaves) for leaves in stretches}
        if len(shapes) > 1 or any(part.spec != spec for part in parts):
            raise HotloopError(
                "The steps were taken, but their results differ in form, and can't be stacked. "
                "Return the same keys and shapes from every step."
            )
        columns = [torch.cat(column) for column in zip(*stretches, strict=True)]
    remaining = iter(columns)

    def stacked(node: tree.Spec) -> tree.Spec | None:
        if node == tree.LEAF:
            return tree.Opaque(next(remaining))
        if not _stacks_itself(node):
            return None
        own = [next(remaining) for _ in range(tree.count_leaves(node))]
        return tree.Opaque(
            torch.stack([tree.build(node, (x[i] for x in own)) for i in range(steps)])
        )

    return tree.build(tree.replace(spec, stacked), remaining)


def _stacks_itself(spec: tree.Spec) -> bool:
    """Whether it is a registered container that `torch.stack` takes, and so may know its shape."""
    is_registered = isinstance(spec, tuple) and isinstance(spec[1], tree.Context)
    return is_registered and hasattr(spec[0], "__torch_function__")  # type: ignore[index]


def as_one_step(result: object) -> tree.Flat:
    """Give a single step's result a first axis of steps, for `join`."""
    spec, leaves = tree.flat(result, is_container)
    return tree.Flat(spec, list(map(_one_step, leaves)))


def _one_step(leaf: tree.Leaf) -> tree.Leaf:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone().unsqueeze(0)
    if type(leaf) is Item:  # run() within a step that is being recorded
        return _one_step(leaf._tensor)
    if type(leaf) is Symbol:
        return torch.tensor(leaf, device="cpu").unsqueeze(0)
    return torch.tensor([plain(leaf)], device="cpu")
