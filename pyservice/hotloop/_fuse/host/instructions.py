"""A code object's instructions, spelled alike in every supported Python.

Each release renames, merges and splits some instructions. They are translated here, mostly to
Python 3.11's names, so that `bytecode` can ask its questions once.
"""

from __future__ import annotations

import bisect
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# These compute nothing, and would only stand between two instructions that belong together.
_SILENT = frozenset({"EXTENDED_ARG", "NOT_TAKEN", "POP_BLOCK"})
_RENAMED = {
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "BINARY_MODULO": "MODULO",
    "INPLACE_MODULO": "MODULO",
}
_OPERATORS = {"%": "MODULO", "%=": "MODULO", "[]": "BINARY_SUBSCR"}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_NO_NEXT = ("JUMP_ABSOLUTE", "JUMP_FORWARD", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE")


class Instruction(NamedTuple):
    opname: str
    argval: Any
    offset: int
    line: int | None
    start: object  # the same for the instructions whose expressions begin at one place
    is_jump_target: bool
    has_name: bool  # whether `argval` is a global's, an attribute's or a module's name


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[Instruction]:
    given = list(dis.get_instructions(code))
    spans = list(code.co_lines())
    firsts = [first for first, _, _ in spans]
    found: list[Instruction] = []
    offset, is_target = None, False
    for each, start in zip(given, _starts(given), strict=True):
        is_target |= each.is_jump_target
        # Python 3.10 reports a frame that is at a long instruction as being at its prefix.
        if offset is None and each.opname == "EXTENDED_ARG":
            offset = each.offset
        if each.opname in _SILENT:
            continue
        line = spans[bisect.bisect_right(firsts, each.offset) - 1][2]
        has_name, at = each.opcode in dis.hasname, each.offset if offset is None else offset
        for name, value in _translated(each, found[-1].opname if found else ""):
            found.append(Instruction(name, value, at, line, start, is_target, has_name))
            is_target = False
        offset = None
    return found


def _translated(each: dis.Instruction, before: str) -> Iterator[tuple[str, Any]]:
    name = each.opname
    if name in _PAIRS:
        yield from zip(_PAIRS[name], each.argval, strict=True)
        return
    if name == "BINARY_OP":
        name = _OPERATORS.get(each.argrepr, name)
    elif name == "IS_OP" and before == "LOAD_COMMON_CONSTANT":
        name = "IS_BUILTIN"  # Python 3.14's own test, before it inlines `any`, `all` or `tuple`
    elif each.opcode in dis.hasjabs and each.argval <= each.offset:
        name = name.replace("JUMP", "JUMP_BACKWARD")
    yield _RENAMED.get(name, name), each.argval


def _starts(given: list[dis.Instruction]) -> list[object]:
    if "positions" not in dis.Instruction._fields:
        return _starts_from_stack(given)
    spans = (getattr(each, "positions", None) for each in given)
    return [span and (span.lineno, span.col_offset) for span in spans]


def _starts_from_stack(given: list[dis.Instruction]) -> list[object]:
    """Python 3.10 keeps no columns. But an expression begins where its stack slot is filled.

    So each instruction gets the offset of the one that first filled the slot of its result.
    """
    index = {each.offset: at for at, each in enumerate(given)}
    starts: list[object] = [None] * len(given)
    # A generator begins by dropping the value that it is sent.
    pending: list[tuple[int, tuple[int, ...]]] = [(0, (-1,))]
    seen = set[int]()
    while pending:
        at, stack = pending.pop()
        if at in seen or at == len(given):
            continue
        seen.add(at)
        each = given[at]
        if each.opcode in dis.hasjabs or each.opcode in dis.hasjrel:
            pending.append((index[each.argval], _stack_after(each, stack, jump=True)))
        after = _stack_after(each, stack, jump=False)
        starts[at] = after[-1] if after else None
        if each.opname not in _NO_NEXT:
            pending.append((at + 1, after))
    return starts


def _stack_after(each: dis.Instruction, stack: tuple[int, ...], *, jump: bool) -> tuple[int, ...]:
    change = dis.stack_effect(each.opcode, each.arg, jump=jump)
    if change <= 0:
        return stack[: len(stack) + change]
    # A method and its object take two slots, of one expression.
    return stack + (stack[-1] if each.opname == "LOAD_METHOD" else each.offset,) * change
