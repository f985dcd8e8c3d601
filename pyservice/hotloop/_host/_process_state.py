"""Process-wide settings that Julia changes as it starts, and that Python should not notice."""

import contextlib
import ctypes
import itertools
import locale
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def preserved(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment `variables` inside the block, and leave the process as it was found."""
    with _environment(variables), _blocking_streams():
        saved_locale = locale.setlocale(locale.LC_ALL)
        try:
            yield
        finally:
            locale.setlocale(locale.LC_ALL, saved_locale)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    python_before, c_before = dict(os.environ), _c_environment()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            if name in python_before:
                os.environ[name] = python_before[name]
            else:
                os.environ.pop(name, None)
        # Julia's own additions (OPENBLAS_*) don't show in os.environ, but children inherit them.
        for added in _c_environment() - c_before - set(os.environb):
            os.unsetenv(added)


def _c_environment() -> set[bytes]:
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    texts = itertools.takewhile(bool, (entries[index] for index in itertools.count()))
    return {text.partition(b"=")[0] for text in texts}


@contextlib.contextmanager
def _blocking_streams() -> Iterator[None]:
    # libuv makes pipes non-blocking, after which Python's `print` and `input` can fail.
    saved = {}
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            saved[descriptor] = os.get_blocking(descriptor)
    try:
        yield
    finally:
        for descriptor, blocking in saved.items():
            os.set_blocking(descriptor, blocking)
