"""What fails on Python 3.10 and yet passes ruff and mypy."""

import ast
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.host_independent

ROOT = Path(__file__).parents[2]
ESCAPES_AND_SETS = re.compile(r"\\.|\[(?:\\.|[^\]])+\]")


def faults(source):
    """Yield the line and the name of each construct that came with Python 3.11."""
    has_backport = re.search(r"from typing_extensions import .*NamedTuple", source)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ClassDef) and len(node.bases) > 1 and not has_backport:
            if "NamedTuple" in map(ast.unparse, node.bases):
                yield node.lineno, "a generic NamedTuple"
        elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).startswith("re."):
            parts = (x.value for x in ast.walk(node.args[0]) if isinstance(x, ast.Constant))
            text = "x".join(x.decode("latin-1") if type(x) is bytes else str(x) for x in parts)
            if re.search(r"[*+?}]\+|\(\?>", ESCAPES_AND_SETS.sub("x", text)):
                yield node.lineno, "a possessive pattern"


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("class Pair(NamedTuple, Generic[T]): pass", 1),
        ("re.compile(rb'[^ ]{0,9}+ ')", 1),
        ("re.match(rf'(?>{x})', y)", 1),
        (r"re.compile(r'[*+]+\++')", 0),
    ],
)
def test_faults_are_found(source, count):
    assert len(list(faults(source))) == count


def test_the_packages_have_none():
    files = [file for folder in ("pyservice", "clients") for file in (ROOT / folder).rglob("*.py")]
    assert [(file.name, *fault) for file in files for fault in faults(file.read_text())] == []
