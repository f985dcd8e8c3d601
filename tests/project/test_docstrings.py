"""The examples in the built-in models' docstrings run, and show what they really return."""

import doctest
import inspect

import gymnasium
import numpy as np
import pytest
import torch

import hotloop
import hotloop.sb3

pytestmark = pytest.mark.host_independent

DOCUMENTED = [
    hotloop.SAC,
    hotloop.Collector,
    hotloop.Embedding,
    hotloop.embedding_grad,
    hotloop.Profile,
    hotloop.embed,
    hotloop.WordVectors,
    hotloop.sb3.SAC,
    hotloop.sb3.accelerate,
]


@pytest.mark.parametrize("public", DOCUMENTED, ids=lambda x: f"{x.__module__}.{x.__name__}")
def test_examples_run_and_every_argument_is_described(public, tmp_path, monkeypatch):
    """A method's example continues its class's."""
    monkeypatch.chdir(tmp_path)
    members = [getattr(public, name) for name in vars(public) if not name.startswith("_")]
    parts = [public, *filter(inspect.isroutine, members)]
    parts = [part for part in parts if callable(part)]
    text = "\n\n".join(map(inspect.getdoc, parts))
    if ".export(" in text:
        pytest.importorskip("jaxlib")  # Python 3.10 has none that is new enough.
    names = {"hotloop": hotloop, "np": np, "torch": torch, "gymnasium": gymnasium}
    examples = doctest.DocTestParser().get_doctest(text, names, public.__name__, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples)
    assert attempted
    assert not failed
    # The drop-in's constructor is described by Stable-Baselines3.
    for part in parts[public is hotloop.sb3.SAC :]:
        arguments = inspect.signature(part).parameters.keys() - {"self", "args", "kwargs"}
        assert [name for name in arguments if name not in part.__doc__] == [], part
