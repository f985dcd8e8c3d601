"""Why a step failed, and which argument is at fault, in words that hold none of the user's code.

torch's errors name no argument. So the suspects are the arguments that flow into the expression
that failed. Among those, an index error points to ids that are out of range, and any other error
to the arguments that are least like those of a request that worked.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import re
import traceback
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

from hotloop._errors import HotloopError, InputError
from hotloop._service.own.call import Call

_Span = tuple[int, int, int, int]  # first line and column, last line and column
_WIDEST = 10**6

# A check that failed in a program, as `_fuse.refusal.step_failed` reports it.
_CHECK = re.compile(r"\(\) stopped[^:]*: (.*?) \((.+?):(\d+)(?:, `|\))")
_REFUSED = re.compile(r"\((.+?):(\d+)(?:, `.*?`)?\)\. (.*)", re.S)
_FUSES_OWN = re.compile(r"An assertion fails|A value is outside the support|The \w+ of \w+ is inv")
_PATH_OR_SOURCE = re.compile(r"[/\\`]|\.py\b")
_ABOUT_INDEX = re.compile(r"out of (range|bounds)|smaller than num_classes|non-negative", re.I)
_ABOUT_DTYPE = re.compile(r"dtype|type|Long\b")


class Diagnosis(NamedTuple):
    """What a client may be told of a failure."""

    reason: str
    suspects: list[str]  # fields, the likeliest first
    line: Hashable  # where it happened, to tell failures apart

    @property
    def is_about_dtype(self) -> bool:
        return _ABOUT_DTYPE.search(self.reason) is not None


def diagnose(
    error: BaseException,
    function: Callable[..., Any],
    call: Call,
    accepted: Collection[Mapping[str, Hashable]],
) -> Diagnosis:
    """Explain why `function` raised `error`. `accepted` has the `Call.forms` that worked."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    reason, span = _reason_and_span(error, code)
    names = _names_reaching(code, span) if code and span else None
    fields = [x for x in call.forms if names is None or x.partition("/")[0] in names]
    if _ABOUT_INDEX.search(reason):
        fields = _by_ids(fields, call, reason) or _by_ids(list(call.forms), call, reason) or fields
    elif accepted:
        nearest = min(accepted, key=lambda forms: sum(_distances(call.forms, forms).values()))
        distances = _distances(call.forms, nearest)
        # An argument may be unusual in a way that only shows in what is made of it.
        unusual = [x for x in fields if distances[x]] or [x for x in call.forms if distances[x]]
        fields = sorted(unusual or fields, key=lambda x: -distances[x])
    return Diagnosis(reason, fields, span or reason)


def _reason_and_span(error: BaseException, code: Any) -> tuple[str, _Span | None]:
    if isinstance(error, HotloopError) and error.__cause__ is None:
        if found := _CHECK.search(str(error)):
            reason, file, line = found.groups()
        elif isinstance(error, InputError) and (found := _REFUSED.search(str(error))):
            file, line, reason = found.groups()
            reason = reason.rstrip(".") if _FUSES_OWN.match(reason) else ""
        else:
            return "it can't be compiled for these arguments", None
        is_here = code is not None and file == code.co_filename
        span = (int(line), 0, int(line), _WIDEST) if is_here else None
        return reason if reason and not _PATH_OR_SOURCE.search(reason) else "a check failed", span
    if isinstance(error, HotloopError) and error.__cause__ is not None:
        error = error.__cause__
    return _reason_of(error), _span_in(code, error)


def _reason_of(error: BaseException) -> str:
    """Return torch's own message. The user's may hold anything, so only its type is given."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    package = str(frames[-1].f_globals.get("__name__")).partition(".")[0] if frames else ""
    text = str(error).partition("\n")[0].rstrip(". ")[:300]
    is_torchs = package in ("torch", "hotloop") and not isinstance(error, HotloopError)
    if is_torchs and text and not _PATH_OR_SOURCE.search(text):
        return text
    return f"it raised {type(error).__name__}"


def _span_at(code: Any, offset: int) -> _Span | None:
    places = itertools.islice(code.co_positions(), offset // 2, None)
    line, end_line, column, end_column = next(places)
    return None if line is None else (line, column or 0, end_line or line, end_column or _WIDEST)


def _span_in(code: Any, error: BaseException) -> _Span | None:
    """Return the expression of the function with this `code` that was running."""
    entry = error.__traceback__
    while entry is not None and code is not None:
        running = entry.tb_frame.f_code
        if (running.co_filename, running.co_name) == (code.co_filename, code.co_name):
            if not hasattr(running, "co_positions"):  # Python 3.10 knows only the line
                return entry.tb_lineno, 0, entry.tb_lineno, _WIDEST
            return _span_at(running, entry.tb_lasti)
        entry = entry.tb_next
    return None


def _names_reaching(code: Any, span: _Span) -> set[str] | None:
    """Return the variables that an expression is computed from, or `None` if that is unknown."""
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    functions = (x for x in ast.walk(module) if isinstance(x, ast.FunctionDef))
    function = next((x for x in functions if x.name == code.co_name and _holds(x, span)), None)
    if function is None:
        return None
    nodes: list[Any] = [x for x in ast.walk(function) if hasattr(x, "lineno")]
    names = {
        x.id
        for x in nodes
        if isinstance(x, ast.Name) and span[:2] <= (x.lineno, x.col_offset) <= span[2:]
    }
    for node in sorted(nodes, key=lambda x: -x.lineno):
        # An assertion's own instruction may be placed on its message, and a raise is in an `if`.
        if isinstance(node, ast.Assert | ast.If) and _holds(node, span):
            names |= _names_in(node.test)
        elif node.lineno < span[0] and isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if node.value is not None and any(_names_in(x) & names - {"self"} for x in targets):
                names |= _names_in(node.value)
    return names


def _holds(node: ast.stmt, span: _Span) -> bool:
    return node.lineno <= span[0] <= (node.end_lineno or 0)


def _names_in(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}


def _by_ids(fields: list[str], call: Call, reason: str) -> list[str]:
    """Return the fields that hold integers, with the likeliest to be out of range first."""
    tensors = {x: call.tensors[x] for x in fields if x in call.tensors}
    ranges = {
        n: (int(x.min()), int(x.max())) for n, x in tensors.items() if not x.is_floating_point()
    }
    if size := re.search(r"size (\d+)", reason):
        ranges = {n: (a, b) for n, (a, b) in ranges.items() if a < 0 or b >= int(size[1])}
    return sorted(ranges, key=lambda name: (ranges[name][0] >= 0, -ranges[name][1]))


def _distances(forms: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, int]:
    """Return 0 for a field that is the same, 1 for another batch size, and 3 for anything else."""

    def distance(form: Any, other: Any) -> int:
        if type(form) is type(other) is tuple and form != other:
            (dtype, shape), (old_dtype, old_shape) = form, other
            is_like = (dtype, len(shape), shape[1:]) == (old_dtype, len(old_shape), old_shape[1:])
            return 1 if is_like else 3
        return 0 if type(form) is type(other) and form == other else 3

    return {name: distance(form, others.get(name)) for name, form in forms.items()}
