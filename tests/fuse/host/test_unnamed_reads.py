"""Attributes that only C code reads are guarded, though no bytecode names them."""

import copy
import functools
import operator
from types import SimpleNamespace

import pytest
import torch

import hotloop

pytestmark = pytest.mark.host_independent

TEMPLATE = "{0.scale}"
lookup = getattr
USUAL = SimpleNamespace(scale=2)

READERS = {
    "==": lambda c: 2 if c == USUAL else 3,
    "!=": lambda c: 3 if c != USUAL else 2,
    "in": lambda c: 2 if c in [USUAL] else 3,
    "== of lists": lambda c: 2 if [c] == [USUAL] else 3,
    "count": lambda c: 3 - [USUAL].count(c),
    "operator.eq": lambda c: 3 - operator.eq(c, USUAL),
    "repr": lambda c: int(repr(c)[-2]),
    "str": lambda c: int(str(c)[-2]),
    "f-string": lambda c: int(f"{c}"[-2]),
    "%": lambda c: int(("%s" % (c,))[-2]),  # noqa: UP031
    "format": lambda c: int("{0.scale}".format(c)),  # noqa: UP030, UP032
    "global template": lambda c: int(TEMPLATE.format(c)),
    "built template": lambda c: int(("{0." + "elacs"[::-1] + "}").format(c)),
    "format_map": lambda c: int("{c.scale}".format_map({"c": c})),
    "unbound format": lambda c: int(str.format("{0.scale}", c)),
    "attrgetter": lambda c: operator.attrgetter("scale")(c),
    "getattr by another name": lambda c: lookup(c, "scale"),
    "getattr in map": lambda c: sum(map(getattr, [c], ["scale"])),
    "getattr in reduce": lambda c: functools.reduce(getattr, ["scale"], c),
    "__getattribute__": lambda c: c.__getattribute__("scale"),
    "copy": lambda c: sum(vars(copy.copy(c)).values()),
}


@pytest.mark.parametrize("name", READERS)
def test_a_change_takes_effect(name):
    read, config = READERS[name], SimpleNamespace(scale=2)
    fused = hotloop.fuse(lambda x: x * read(config))
    assert [fused(torch.ones(())).item() for _ in range(3)] == [2, 2, 2]
    config.scale = 3
    assert fused(torch.ones(())).item() == 3


def test_an_unread_counter_beside_a_comparison_records_nothing():
    config = SimpleNamespace(scale=2, kind="a", steps=0)
    fused = hotloop.fuse(lambda x: x * config.scale if config.kind == "a" else x)
    for config.steps in range(4):
        assert fused(torch.ones(())).item() == 2
    assert fused.recordings == 1
