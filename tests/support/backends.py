"""Running a behavioural test on each back end."""

import functools
import os
import weakref
import zlib

import pytest

import hotloop
from hotloop import _backend
from hotloop._xla import compiled, tensors
from hotloop._xla.device import open_device

BACKENDS = ["native", pytest.param("xla", marks=pytest.mark.host_independent)]
FUSE_BACKENDS = ["native", "xla", "xla as on a gpu"]
_COMPILED_AS_FOR_A_GPU = weakref.WeakKeyDictionary()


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


def as_on_a_gpu(monkeypatch):
    """Give XLA on the CPU the programs that a GPU gets, and have tensors cross as they do there.

    Scalars and seeds stand for the tensors that stay on the host.
    """
    source_of = compiled.source_of
    monkeypatch.setattr(open_device("cpu"), "takes_tensors", True)
    monkeypatch.setattr(compiled, "_compiled", _COMPILED_AS_FOR_A_GPU)
    monkeypatch.setattr(compiled, "source_of", lambda x, *, tf32, cpu: source_of(x, tf32=tf32))
    monkeypatch.setattr(tensors, "is_local", lambda _, x: x.numel() > 2)


def fuse_on(where, monkeypatch):
    """Make one of `FUSE_BACKENDS` that of every fused step that names none."""
    if where != "native":
        select = _backend.select

        def on_xla(backend="auto", *args, **kwargs):
            return select("xla" if backend == "auto" else backend, *args, **kwargs)

        monkeypatch.setattr(_backend, "select", on_xla)
    if where == "xla as on a gpu":
        as_on_a_gpu(monkeypatch)


def marks_on(where, is_sampled):
    """`make test` runs a sample of the cases on XLA, and `make test-long` the rest."""
    if where == "native":
        return []
    return [pytest.mark.host_independent, *[pytest.mark.slow, pytest.mark.long] * (not is_sampled)]


def is_sampled(name, one_in):
    """A fixed choice among names. `HOTLOOP_TEST_SAMPLE` makes another."""
    return zlib.crc32(f"{name} {os.environ.get('HOTLOOP_TEST_SAMPLE', '')}".encode()) % one_in == 0
