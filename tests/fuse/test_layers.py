"""`_fuse`'s parts depend on each other in one direction, and its modules form no cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

from hotloop import _fuse

pytestmark = pytest.mark.host_independent

ROOT = Path(_fuse.__file__).parent
# Each may import only those before it.
ORDER = [
    *(
        "allowance",
        "marks",
        "dispatching",
        "source",
        "refusal",
        "tree",
        "graph",
        "lowering",
        "host",
        "capture",
        "binding",
    ),
    *(
        "runtime",
        "loops",
        "pipeline",
        "stacking",
        "schedule",
        "epochs",
        "audit",
        "bucket",
        "cache",
        "executor",
        "debug",
    ),
    *("driver", "fused", "footprint"),
]


def imports():
    """The modules of `_fuse` that each of them imports by its full name."""
    files = {".".join(x.relative_to(ROOT).with_suffix("").parts): x for x in ROOT.rglob("*.py")}
    del files["__init__"]
    found = {}
    for module, file in files.items():
        names = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("hotloop._fuse"):
                base = node.module.split(".")[2:]
                for name in (".".join([*base, x.name]) for x in node.names):
                    names.add(name if name in files else ".".join(base))
        found[module] = names
    return found


def test_each_part_imports_only_earlier_ones():
    for module, names in imports().items():
        level = ORDER.index(module.partition(".")[0])
        assert not [x for x in names if ORDER.index(x.partition(".")[0]) > level], module


def test_no_modules_form_a_cycle():
    found = imports()
    assert set(graphlib.TopologicalSorter(found).static_order()) >= set(found)
