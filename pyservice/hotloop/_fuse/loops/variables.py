"""What a loop's body does with its function's local variables, from its syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MUTATORS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "popleft"}
    | {"remove", "clear", "sort", "reverse"}
)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and all inside them, but not what is inside a nested function or class."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from in_scope(ast.iter_child_nodes(node))


def read(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that the nodes may read, also from nested functions."""
    return {name for node in nodes for name in _read(node)}


def _read(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = read(ast.iter_child_nodes(node))
    if isinstance(node, _COMPREHENSIONS):
        own = assigned(x.target for x in node.generators)
        return names - own | _read(node.generators[0].iter)
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    return names


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that the nodes may bind in their own scope."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)  # a definition, a handler's exception, or a pattern's capture
        if isinstance(node, ast.comprehension):
            names |= assigned([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            names |= assigned(ast.iter_child_nodes(node))
    return names


def read_first(statements: Sequence[ast.stmt], bound: set[str]) -> set[str]:
    """Return the names that may be read before they are assigned.

    `bound` has the names that are certain to be assigned by then, and gains those that become so.
    """
    names: set[str] = set()
    for node in statements:
        if isinstance(node, ast.If):
            sides = [set(bound), set(bound)]
            names |= read([node.test]) - bound
            names |= read_first(node.body, sides[0]) | read_first(node.orelse, sides[1])
            bound |= sides[0] & sides[1]
        elif isinstance(node, ast.With):
            names |= read(node.items) - bound
            bound |= assigned(node.items)
            names |= read_first(node.body, bound)
        elif isinstance(node, ast.For):
            names |= read([node.iter, node.target, *node.orelse]) - bound
            names |= read_first(node.body, bound | assigned([node.target]))
        else:
            names |= read([node]) - bound
            if isinstance(node, ast.Assign):
                bound |= assigned(node.targets)
            elif isinstance(node, ast.AnnAssign) and node.value is not None:
                bound |= assigned([node.target])
    return names


def mutated(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names of the containers that the nodes can be seen to change."""
    names = set()
    for node in (x for each in nodes for x in ast.walk(each)):
        is_store = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_store or (isinstance(node, ast.Attribute) and node.attr in _MUTATORS):
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
        elif isinstance(node, ast.AugAssign):
            node = node.target
        else:
            continue
        if isinstance(node, ast.Name):
            names.add(node.id)
    return names


def only_augmented(nodes: Sequence[ast.stmt]) -> set[str]:
    """Return the names that are bound only as by `+=`, which leaves a tensor the same object."""
    targets = [x.target for x in in_scope(nodes) if isinstance(x, ast.AugAssign)]
    names = (x for x in in_scope(nodes) if isinstance(x, ast.Name) and x not in targets)
    return assigned(targets) - assigned(names)


def captured(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that functions defined among the nodes may read when they are called."""
    return read(x for x in in_scope(nodes) if isinstance(x, (*_SCOPES, ast.GeneratorExp)))
