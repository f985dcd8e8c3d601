"""Facts about an ATen call that every dispatch mode here needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

_HIDDEN_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# Batch norm writes these, though its schema may not say so.
_STATISTICS = ("running_mean", "running_var")


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class Operation(NamedTuple):
    """An operator with its arguments."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def is_random(self) -> bool:
        # Attention carries the tag for its dropout, which its lowering deals with.
        return torch.Tag.nondeterministic_seeded in self.op.tags and "attention" not in self.name

    @property
    def is_view(self) -> bool:
        op = self.op
        return op.is_view or self.name in _HIDDEN_VIEWS or torch.Tag.inplace_view in op.tags

    def named(self) -> dict[str, Any]:
        """Return the arguments that were given, by their names in the schema."""
        names = (x.name for x in self.op._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def tensors(self) -> Iterator[torch.Tensor]:
        return tensors_in([*self.args, *self.kwargs.values()])

    def written(self) -> list[torch.Tensor]:
        """Return the tensors that it may change in place."""
        named = self.named()
        return [
            tensor
            for x in self.op._schema.arguments
            if (x.alias_info is not None and x.alias_info.is_write) or x.name in _STATISTICS
            for tensor in tensors_in(named.get(x.name))
        ]

    def per_tensor(self) -> Iterator[Operation]:
        """Divide an in-place `_foreach` operation into one for each position of its lists.

        torch goes through them in order, so an entry may read what an earlier one wrote. Any other
        operation is yielded whole, and so are lists of unequal length, for torch to refuse.
        """
        names = [x.name for x in self.op._schema.arguments]

        def part(name: str, value: Any, index: int) -> Any:
            is_list = isinstance(value, list | tuple) or name == "scalars"  # which may be a tensor
            return value[index : index + 1] if is_list else value

        lengths = {len(x) for x in self.args if isinstance(x, list | tuple)}
        is_in_place = self.name.startswith("_foreach_") and self.name.endswith("_")
        if not is_in_place or len(lengths) != 1 or not self.args[0]:
            yield self
            return
        for index in range(len(self.args[0])):
            args = tuple(part(*pair, index) for pair in zip(names, self.args, strict=False))
            yield Operation(self.op, args, {k: part(k, x, index) for k, x in self.kwargs.items()})

    def run(self) -> Any:
        """Run it from inside a dispatch mode, with the effects that it has without one.

        Autograd learns of an in-place change from the tensor's version counter. An operator that
        writes to a list of tensors has no kernel that counts: it leaves that to the operations that
        it calls, and below a mode those skip autograd. Without the count, a view of such a tensor
        would keep its old gradient function, and a saved tensor would pass as unchanged.
        """
        result = self.op(*self.args, **self.kwargs)
        writes_list = any(x.is_out and "List" in str(x.type) for x in self.op._schema.arguments)
        if writes_list or self.name.startswith("_foreach_"):
            torch.autograd.graph.increment_version(self.written())
        return result
