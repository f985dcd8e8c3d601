"""Install what is missing, show the set-up, and check one gradient."""

import argparse
import importlib.metadata
import platform
import sys

import numpy as np

import hotloop

from .. import _backend, _bridge, _host, _toolchain
from .._errors import SetupError
from .._xla import cuda_versions
from . import _placement

_PACKAGES = ("numpy", "juliacall", "torch", "jax", "jaxlib", "stable-baselines3")
_TOLERANCE = 1e-5


def configure(parser: argparse.ArgumentParser) -> None:
    _placement.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    # Each line is printed as soon as it is known, so that a failure shows how far things got.
    _show("hotloop", _version("hotloop"))
    _show("python", f"{platform.python_version()} at {sys.executable}")
    _show("packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    _show("cuda", cuda_versions.summary())
    _show("platform", platform.platform())
    _show("cache", _toolchain.cache_folder())
    if obstacle := _toolchain.enzyme_obstacle():
        _show("enzyme", f"none, so only hotloop.fuse can train here. {obstacle}")
    else:
        enzyme = _toolchain.find_enzyme()
        _show("enzyme", f"enzyme-ad {_toolchain.ENZYME_VERSION}, run by {enzyme.python}")
    host = _host.start()
    _show("julia", host.julia)
    _show("host", f"{host.name}, because {host.reason}")
    facts = _bridge.info().items()
    _show("engine", ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in facts))
    placement = _placement.read(arguments)
    backend = _backend.select(*placement)
    _show("back end", f"{backend.name} on {backend.device or 'its default device'}")
    if obstacle:
        _show("self-check", "skipped: it takes a gradient by Enzyme")
    else:
        error = _gradient_error(placement)
        _show("self-check", f"ok: a gradient is within {error:.0e} of NumPy's")
    return 0


def _show(label: str, value: object) -> None:
    print(f"{label:<12}{value}", flush=True)


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _gradient_error(placement: _backend.Placement) -> float:
    """Compare `embedding_grad` with its closed form, on ids that repeat."""
    random = np.random.default_rng(0)
    center, context = random.standard_normal((2, 20, 8), dtype=np.float32)
    center_ids, context_ids = random.integers(20, size=(2, 64))
    labels = random.integers(2, size=64).astype(np.float32)
    found = hotloop.embedding_grad(
        center, context, center_ids, context_ids, labels, **placement._asdict()
    )

    u, v = center[center_ids].astype(np.float64), context[context_ids].astype(np.float64)
    logits = (u * v).sum(-1)
    slope = (1 / (1 + np.exp(-logits)) - labels)[:, None] / len(labels)
    d_center, d_context = np.zeros(center.shape), np.zeros(context.shape)
    np.add.at(d_center, center_ids, slope * v)
    np.add.at(d_context, context_ids, slope * u)
    expected = (np.mean(np.logaddexp(0, logits) - labels * logits), d_center, d_context)

    error = float(np.max([np.max(np.abs(a - b)) for a, b in zip(found, expected, strict=True)]))
    if not error <= _TOLERANCE:
        raise SetupError(
            f"The self-check failed: embedding_grad differs from NumPy by {error:.1e}. Delete "
            f"{_toolchain.cache_folder()} and try again. If it fails again, report this output."
        )
    return error
