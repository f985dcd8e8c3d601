"""Running a behavioural test on each back end."""

import functools

import pytest

import hotloop

BACKENDS = ["native", pytest.param("xla", marks=pytest.mark.host_independent)]


def on_both(test):
    """Run `test` twice, the second time with "xla" as the default of every `backend` argument."""
    marked = pytest.mark.parametrize("backend", BACKENDS, indirect=True)(test)
    return pytest.mark.usefixtures("backend")(marked)


@functools.cache
def _takers():
    """The public functions that have a `backend` argument."""
    models = (hotloop.SAC, hotloop.Embedding)
    return [hotloop.embedding_grad, *(f for x in models for f in (x.__init__, x.load.__func__))]


@pytest.fixture
def backend(request, monkeypatch):
    if request.param != "native":
        for function in _takers():
            monkeypatch.setitem(function.__kwdefaults__, "backend", request.param)
        assert hotloop.Embedding(1, 1).backend == request.param
    return request.param
