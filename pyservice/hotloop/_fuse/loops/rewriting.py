"""Finds a function's training loop in its source, and makes a function of the loop's body.

`for batch in batches: BODY` becomes a loop that passes its variables to a callback, which calls

    def body(given, names, held):  # a variable is in `given`, or is among `names` and on `held`
        BODY
        return how_it_ended, {the variables that are read later}

Every statement keeps its file and line, so errors and tracebacks read as before.
"""

from __future__ import annotations

import ast
import dataclasses
import dis
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import TypeGuard

from hotloop._fuse.loops import variables
from hotloop._fuse.source import Place

CALLBACK = "the loop's callback"  # a constant of the outer code, for the caller to replace
_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# With these, a function could tell that its body has been moved.
_TELLING = frozenset({"locals", "vars", "eval", "exec", "super"})


@dataclasses.dataclass(frozen=True)
class Rewritten:
    function: FunctionType
    outer: CodeType
    body: CodeType
    place: Place  # of the loop
    inputs: tuple[str, ...]  # the variables that the body reads before it assigns them
    mutated: frozenset[str]
    augmented: frozenset[str]
    fresh: frozenset[str]  # those that some loop assigns, and so hold batches and not state
    tail: int | None  # the line from which the function is plain Python, if it has no loop

    @property
    def summary(self) -> str:
        if self.tail is not None:
            place = self.place._replace(line=self.tail)
            return f"The step is compiled up to a statement that needs Python ({place})."
        return (
            f"The body of a loop is compiled ({self.place}). The loop itself, and the code around "
            "it, run as plain Python."
        )


def rewrite(
    function: FunctionType, trains: Callable[[str], bool], tail: int | None = None
) -> Rewritten | None:
    """Rewrite the innermost loop that holds every call whose name `trains`, if there is one.

    Given the line at which a `tail` begins, the statements before it are taken as that loop's body.
    """
    code = function.__code__
    if code.co_flags & _NOT_PLAIN or (found := _parsed(function)) is None:
        return None
    module, definition = found
    # A call of `backward` itself is surer than a guess at what other calls do.
    is_direct = any(x.endswith("backward") for x in code.co_names)
    trains = (lambda x: x.endswith("backward")) if is_direct else trains
    loop = _training_loop(definition, trains) if tail is None else _head(definition, trains, tail)
    if loop is None:
        return None
    body, own = loop.body, {*code.co_varnames, *code.co_cellvars}
    loop.body = []
    outside = variables.read(definition.body)
    inputs = sorted(variables.read_first(body, set()) & own)
    outputs = sorted(variables.assigned(body) & own & {*outside, *inputs})
    if (
        variables.captured(definition.body) & variables.assigned(body)
        or _TELLING & variables.read(body)
        or any(x.startswith("__") for x in own)  # Python changes these names in a class
    ):
        return None
    loops = (x for x in variables.in_scope(definition.body) if isinstance(x, ast.For | ast.While))
    fresh, mutated = variables.assigned([*loops, *body]), variables.mutated(body)
    declared = [x for x in variables.in_scope([*definition.body, *body]) if _is_declaration(x)]
    loop.body = _call_of_body(loop, outputs)
    inner = _body_function(loop, body, inputs, outputs, declared)
    definition.body = [*declared, inner, *_without_declarations(definition.body)]
    outer = _find(_compiled(ast.fix_missing_locations(module), code), code)
    if outer is None or outer.co_freevars != code.co_freevars:
        return None
    made = next(x for x in _codes(outer) if x.co_name == inner.name)
    return Rewritten(
        function,
        outer,
        _named_like(made, code),
        Place(code.co_filename, loop.lineno),
        tuple(inputs),
        frozenset(mutated),
        frozenset(variables.only_augmented(body)),
        frozenset(fresh),
        tail,
    )


def _parsed(function: FunctionType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """Parse the function's file, unless that no longer holds the code that the function runs."""
    code = function.__code__
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        again = _find(_compiled(module, code), code)
    except (SyntaxError, ValueError):
        return None
    if again is None or list(_meaning(again)) != list(_meaning(code)):
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            if first == code.co_firstlineno:
                return module, node
    return None


def _compiled(module: ast.Module, like: CodeType) -> CodeType:
    return compile(module, like.co_filename, "exec", dont_inherit=True)


def _codes(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes(each)


def _find(module: CodeType, like: CodeType) -> CodeType | None:
    key = like.co_name, like.co_firstlineno
    return next((x for x in _codes(module) if (x.co_name, x.co_firstlineno) == key), None)


def _named_like(code: CodeType, like: CodeType) -> CodeType:
    names = (x for x in ("co_name", "co_qualname") if hasattr(like, x))  # 3.10 lacks the second
    return code.replace(**{name: getattr(like, name) for name in names})


def _meaning(code: CodeType) -> Iterator[object]:
    """Yield the instructions, but for how methods are called, which differs in a notebook."""
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _meaning(each.argval)
        elif each.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            name = "LOAD_ATTR" if each.opname == "LOAD_METHOD" else each.opname
            is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
            yield name, None if is_jump else (type(each.argval), each.argval)


def _calls(nodes: Iterable[ast.AST], is_counted: Callable[[str], bool]) -> int:
    calls = (x.func for x in variables.in_scope(nodes) if isinstance(x, ast.Call))
    return sum(is_counted(getattr(x, "attr", None) or getattr(x, "id", "")) for x in calls)


def _training_loop(
    definition: ast.FunctionDef, trains: Callable[[str], bool]
) -> ast.For | ast.While | None:
    total = _calls(definition.body, trains)
    loops = (x for x in variables.in_scope(definition.body) if isinstance(x, ast.For | ast.While))
    holding = [x for x in loops if total and _calls(x.body, trains) == total]
    return holding[-1] if holding else None


def _head(definition: ast.FunctionDef, trains: Callable[[str], bool], line: int) -> ast.For | None:
    """Put the statements before `line` in a loop of one round, if they hold all the training."""
    head = [x for x in definition.body if (x.end_lineno or 0) < line]
    tail = definition.body[len(head) :]
    if not _calls(head, trains) or _calls(tail, lambda x: trains(x) or x == "step"):
        return None
    (loop,) = _statements("for _hotloop_head in (0,): pass", head[0])
    assert isinstance(loop, ast.For)
    loop.body, definition.body = head, [loop, *tail]
    return loop


def _is_declaration(node: ast.AST) -> TypeGuard[ast.stmt]:
    return isinstance(node, ast.Global | ast.Nonlocal)


class _Moved(ast.NodeTransformer):
    """Drops `global` and `nonlocal`, which go first. In a body, it also tags each `return`."""

    def __init__(self, is_body: bool) -> None:
        self._is_body = is_body

    def visit(self, node: ast.AST) -> ast.AST:
        if _is_declaration(node):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.Return) and self._is_body:
            value = node.value or ast.Constant(None)
            node.value = ast.Tuple([ast.Constant("return"), value], ast.Load())
        is_scope = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        return node if is_scope else self.generic_visit(node)


def _without_declarations(statements: list[ast.stmt], is_body: bool = False) -> list[ast.stmt]:
    return [_Moved(is_body).visit(x) for x in statements]  # type: ignore[misc]


def _statements(source: str, at: ast.stmt) -> list[ast.stmt]:
    """Parse generated code, which holds nothing of the user's but variables' names."""
    statements = ast.parse(source).body
    for node in (x for each in statements for x in ast.walk(each)):
        ast.copy_location(node, at)
        node.end_lineno, node.end_col_offset = at.lineno, at.col_offset  # type: ignore[attr-defined]
    return statements


def _call_of_body(loop: ast.stmt, outputs: list[str]) -> list[ast.stmt]:
    lines = [
        f"_hotloop_callback = {CALLBACK!r}",
        "_hotloop_end, _hotloop_left = _hotloop_callback()",
        "if _hotloop_end == 'return': return _hotloop_left",
        *(f"if {x!r} in _hotloop_left: {x} = _hotloop_left[{x!r}]" for x in outputs),
        "if _hotloop_end == 'break': break",
    ]
    return _statements("\n".join(lines), loop)


def _body_function(
    loop: ast.stmt,
    body: list[ast.stmt],
    inputs: list[str],
    outputs: list[str],
    declared: list[ast.stmt],
) -> ast.FunctionDef:
    lines = ["def _hotloop_body(_hotloop_given, _hotloop_names, _hotloop_held):"]
    for name in inputs:
        lines.append(f" if {name!r} in _hotloop_given: {name} = _hotloop_given[{name!r}]")
        lines.append(f" elif {name!r} in _hotloop_names: {name} = _hotloop_held.{name}")
    # In a loop of one round, `break` and `continue` keep their meaning.
    lines += [" _hotloop_end, _hotloop_left = 'break', {}", " for _hotloop_once in (0,): pass"]
    lines.append(" else: _hotloop_end = None")
    for name in outputs:
        lines += [f" try: _hotloop_left[{name!r}] = {name}", " except NameError: pass"]
    lines.append(" return _hotloop_end, _hotloop_left")
    (function,) = _statements("\n".join(lines), loop)
    assert isinstance(function, ast.FunctionDef)
    once = next(x for x in function.body if isinstance(x, ast.For))
    once.body = _without_declarations(body, is_body=True)
    function.body[:0] = declared
    return function
