"""What can be told about a piece of Python from its bytecode, before it runs."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Literal, NamedTuple, TypeAlias

from hotloop._fuse.host.instructions import Instruction, instructions

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "FOR_ITER")
_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_OPS = ("_ATTR", "_METHOD")
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "_DEREF", "LOAD_ATTR", "IMPORT_FROM")
# Functions that read an attribute whose name is data.
_BY_VALUE = frozenset({"attrgetter", "methodcaller", "__getattribute__", "getattr_static"})
# Functions and methods that compare their arguments, or turn them into text.
COMPARING = frozenset(
    {"eq", "ne", "contains", "countOf", "indexOf", "index", "count", "remove", "groupby"}
    | {"repr", "str", "ascii", "format", "format_map"}
    | {"__eq__", "__ne__", "__contains__", "__repr__", "__str__", "__format__"}
)

Use: TypeAlias = Literal["discarded", "tested", "returned", "kept"]


class Reads(NamedTuple):
    """What a piece of code may read, on any of its branches."""

    globals: frozenset[str]
    attributes: frozenset[str]
    # The attributes that may be a module's: in a dotted name that starts at a global or an import.
    dotted: frozenset[str]
    imports: frozenset[str]
    # Names whose value is passed on, stored or compared, and not just asked for an attribute.
    escaping: frozenset[str]
    strings: tuple[str, ...]
    # Arguments whose `__dict__` it reads.
    opened: tuple[str, ...]
    reads_unnamed_attributes: bool
    compares_or_prints: bool
    has_loop: bool
    # The line of an `is True` or `is False`.
    identity_test: int | None


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> Reads:
    steps = instructions(code)
    stored = {x.argval for x in steps if x.opname == "STORE_FAST"}
    opened, unnamed = [], not _BY_VALUE.isdisjoint(code.co_names)
    line = None
    for before, each in itertools.pairwise(steps):
        if each.opname == "IS_OP" and before.opname == "LOAD_CONST" and type(before.argval) is bool:
            line = each.line or code.co_firstlineno
        unnamed |= each.opname == "MATCH_CLASS"
        if each.opname == "LOAD_ATTR" and each.argval == "__dict__":
            if before.opname == "LOAD_FAST" and before.argval not in stored:
                opened.append(before.argval)
            else:
                unnamed = True

    def named(*operations: str) -> frozenset[str]:
        return frozenset(x.argval for x in steps if x.opname.endswith(operations))

    return Reads(
        globals=named(*_GLOBAL_OPS),
        attributes=named(*_ATTRIBUTE_OPS, "IMPORT_FROM"),
        dotted=frozenset(_dotted(steps)),
        imports=named("IMPORT_NAME"),
        escaping=frozenset(_escaping(steps)),
        strings=tuple(_strings(code.co_consts)),
        opened=tuple(opened),
        reads_unnamed_attributes=unnamed,
        compares_or_prints=_compares_or_prints(steps),
        has_loop=any("BACKWARD" in x.opname for x in steps),
        identity_test=line,
    )


def _dotted(steps: list[Instruction]) -> Iterator[str]:
    pairs = itertools.pairwise(steps)
    imported = {after.argval for each, after in pairs if each.opname.startswith("IMPORT_")}
    is_dotted = False
    for each in steps:
        if each.opname == "IMPORT_FROM" or (is_dotted and each.opname.endswith(_ATTRIBUTE_OPS)):
            yield each.argval
        else:
            is_local = each.opname.startswith("LOAD_FAST") and each.argval in imported
            is_dotted = is_local or each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple | frozenset):
            yield from _strings(each)


def _escaping(steps: list[Instruction]) -> Iterator[str]:
    for each, after in itertools.pairwise(steps):
        is_lookup = after.opname.endswith(_ATTRIBUTE_OPS) and after.argval not in COMPARING
        if each.opname.endswith(_NAMED_LOADS) and not is_lookup:
            yield each.argval


def _compares_or_prints(steps: list[Instruction]) -> bool:
    """Comparing with a constant doesn't count, and nor does the text of an exception."""
    has_template = any(isinstance(x.argval, str) and "%" in x.argval for x in steps)
    for at, (before, each) in enumerate(itertools.pairwise(steps), 1):
        if each.opname == "CONTAINS_OP" or (each.opname == "COMPARE_OP" and "=" in each.argval):
            if before.opname != "LOAD_CONST":
                return True
        elif (
            each.opname.startswith(("FORMAT_", "CONVERT_VALUE"))
            or (each.has_name and each.argval in COMPARING)
            or (each.opname == "MODULO" and has_template)
        ) and not _raises(steps[at:]):
            return True
    return False


def _position(frame: FrameType) -> int:
    """Return the index of the instruction that `frame` is running."""
    offsets = instructions(frame.f_code)
    return bisect.bisect_right(offsets, frame.f_lasti, key=lambda x: x.offset) - 1


def _after_call(code: list[Instruction], at: int) -> int:
    # Python 3.11 may make a call from the instruction before it.
    return at + 1 + (code[at].opname == "PRECALL")


def use_of_result(frame: FrameType) -> Use:
    """Say what `frame` does with the value that it is computing. "tested" is for `is None`."""
    code, at = instructions(frame.f_code), _position(frame)
    names = [x.opname for x in code[_after_call(code, at) :][:2]]
    if not names or names[0] == "POP_TOP" or code[at].opname.startswith(("STORE_", "DELETE_")):
        return "discarded"
    if names[0].endswith("NONE") or "IS_OP" in names:
        return "tested"
    return "returned" if names[0] == "RETURN_VALUE" else "kept"


def _callee(frame: FrameType) -> list[Instruction]:
    """Return the instructions that loaded what `frame` is calling, if it is at a call."""
    code, at = instructions(frame.f_code), _position(frame)
    if "CALL" not in code[at].opname:
        return []
    return [x for x in code[:at] if x.opname.startswith("LOAD_") and x.start == code[at].start]


def callee_names(frame: FrameType) -> list[str]:
    """Return the global and the attributes in the dotted name that `frame` is calling."""
    return [x.argval for x in _callee(frame) if x.has_name]


def _calls_by_name(frame: FrameType, function: CodeType) -> bool:
    names = callee_names(frame) or [x.argval for x in _callee(frame)[:1]]
    return names[-1:] == [function.co_name]


def store_of_result(frame: FrameType) -> Instruction | None:
    """Return the instruction that stores the result of `frame`'s call, if that is its only use."""
    code, at = instructions(frame.f_code), _position(frame)
    later = code[_after_call(code, at) :]
    if later[0].opname.startswith("STORE_"):
        return later[0]
    # The target's own expression comes first, as in `self.loaders[name] = ...`.
    first = next(x for x in later if not x.opname.startswith("LOAD_"))
    is_lookup = later[0].opname in ("LOAD_ATTR", "LOAD_METHOD")
    return first if first.opname in ("STORE_ATTR", "STORE_SUBSCR") and not is_lookup else None


def is_in_loop(frame: FrameType) -> bool:
    jumps = (x for x in instructions(frame.f_code) if "BACKWARD" in x.opname)
    return any(x.argval <= frame.f_lasti <= x.offset for x in jumps)


def is_subscript(frame: FrameType) -> bool:
    return instructions(frame.f_code)[_position(frame)].opname.endswith(("SUBSCR", "SLICE"))


def returns_nothing(code: CodeType) -> bool:
    pairs = itertools.pairwise(instructions(code))
    ends = [
        x if x.opname == "RETURN_CONST" else y for y, x in pairs if x.opname.startswith("RETURN_")
    ]
    jumps = any(x.is_jump_target and x.opname == "RETURN_VALUE" for x in instructions(code))
    return not jumps and all(x.opname.endswith("_CONST") and x.argval is None for x in ends)


def tests_for_none(code: CodeType) -> bool:
    return any(x.opname.endswith("NONE") or x.opname == "IS_OP" for x in instructions(code))


def names_ahead(frame: FrameType) -> Iterator[str]:
    """Yield the names and strings in the instructions that `frame` may still run."""
    code, at = instructions(frame.f_code), _position(frame)
    loops = [x.argval for x in code[at:] if "BACKWARD" in x.opname]
    start = min([code[at].offset, *loops])
    return (x.argval for x in code if x.offset >= start and type(x.argval) is str)


def asserted(frame: FrameType) -> tuple[bool | None, FrameType]:
    """If the truth that `frame` is asking for decides only whether to raise, return the safe one.

    So `assert x` gives `True`, `if x: raise` gives `False`, and any other test gives `None`. A
    helper may hand the truth to its caller, as by `return bool(x)`. The frame that tests it is
    returned too.
    """
    code, at, asking = instructions(frame.f_code), _position(frame), frame
    if callee_names(frame) == ["bool"] and "bool" not in frame.f_globals:
        at = _after_call(code, at)
    is_negated = False
    while code[at].opname in ("TO_BOOL", "UNARY_NOT", "RETURN_VALUE"):
        is_negated ^= code[at].opname == "UNARY_NOT"
        if code[at].opname != "RETURN_VALUE":
            at += 1
        # A caller that names another function gets that one's result, as from `any(map(f, xs))`.
        elif frame.f_back and _calls_by_name(frame.f_back, frame.f_code):
            frame = frame.f_back
            code = instructions(frame.f_code)
            at = _after_call(code, _position(frame))
        else:
            break
    safe = _safe_side(code, at)
    return (None, asking) if safe is None else (safe != is_negated, frame)


def _safe_side(code: list[Instruction], at: int) -> bool | None:
    """If `code[at]` is a branch with one side that only raises, return the other's condition."""
    jump = code[at]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _raises(code[at + 1 :]):
        return jumps_if
    return not jumps_if if _raises([x for x in code if x.offset >= jump.argval]) else None


def _raises(code: list[Instruction]) -> bool:
    """Whether `code` reaches a `raise` before any jump or return."""
    for each in code:
        if each.opname == "RAISE_VARARGS":
            return True
        if "JUMP" in each.opname or each.opname in _ENDS:
            break
    return False
