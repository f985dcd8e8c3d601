"""Recognises, with generated code, a value whose form is that of one seen on earlier steps.

A sampler's batch and a stored distribution are new on every step, and taking one apart with
`tree.flatten` to describe its leaves costs as much as a small program does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.distributions import Distribution

from hotloop._fuse import tree
from hotloop._fuse.dispatching import torch_function_off
from hotloop._fuse.host import codegen
from hotloop._fuse.host.guards import layout_check

Parts: TypeAlias = tuple[list[Any], list[object]]  # a value's leaves, and its containers
_ATOMS = (type(None), bool, str, torch.Size)


class Recogniser:
    """`parts` takes apart a value like the one that was learnt, and gives `None` for any other.

    It may also turn away one that would do, so the caller then looks in the general way.
    """

    def __init__(self) -> None:
        self.parts: Callable[[object], Parts | None] = lambda value: None
        self._seen, self._patience = 0, codegen.HOT

    def learn(self, spec: tree.Spec, leaves: Sequence[Any]) -> None:
        """Note a value that `parts` has turned away, though it has the wanted form."""
        self._seen += 1
        if self._seen < self._patience:
            return
        self._patience *= 4
        code, names, containers = codegen.Function("value"), list[str](), list[str]()
        with torch_function_off():
            if not (all(map(_is_plain, leaves)) and _write(code, "value", spec, names, containers)):
                return
            pairs = list(zip(names, leaves, strict=True))
            code.require(*(f"type({name}) is {code(type(x))}" for name, x in pairs))
            if tensors := {name: x for name, x in pairs if type(x) is torch.Tensor}:
                code.require(f"{code(layout_check([*tensors.values()]))}({', '.join(tensors)})")
        code.add(f"return [{', '.join(names)}], [{', '.join(containers)}]")
        self.parts = code.finish()


def _is_plain(leaf: Any) -> bool:
    is_tensor = type(leaf) is torch.Tensor
    return leaf.layout == torch.strided if is_tensor else type(leaf) in tree.NUMBERS


def _write(
    code: codegen.Function, name: str, spec: Any, leaves: list[str], containers: list[str]
) -> bool:
    """Add tests that the variable `name` has `spec`. Returns whether there are such tests."""
    if spec == tree.LEAF:
        leaves.append(name)
        return True
    if not isinstance(spec, tuple):
        return False
    kind = spec[0]
    code.require(f"type({name}) is {code(kind)}")
    if len(spec) == 2:
        code.require(f"{name} == {code(spec[1])}")
        return kind in _ATOMS
    _, keys, specs = spec
    if keys is None:
        code.require(f"len({name}) == {len(specs)}")
        items = name
    elif type(keys) is tuple and (kind is dict or _is_distribution(kind)):
        table = name if kind is dict else f"{name}.__dict__"
        code.require(f"(*{table},) == {code(keys)}")
        items = f"{table}.values()"
    else:
        return False
    containers.append(name)
    names = [f"{name}_{index}" for index in range(len(specs))]
    code.add(f"[{', '.join(names)}] = {items}")
    return all(_write(code, *pair, leaves, containers) for pair in zip(names, specs, strict=True))


def _is_distribution(kind: type) -> bool:
    return issubclass(kind, Distribution) and not hasattr(kind, "__dataclass_fields__")
