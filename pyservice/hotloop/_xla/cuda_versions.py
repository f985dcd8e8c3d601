"""Finds installs in which torch and XLA's plug-in are for different major versions of CUDA.

Each brings a cuDNN, as `nvidia-cudnn-cu12` or `nvidia-cudnn-cu13`. Both of those install the same
files, so pip lets the second overwrite the first, and one library then loads the other's cuDNN.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from pathlib import Path

_MAJORS = (12, 13)


def _installed(pattern: str) -> dict[int, str]:
    """The version of the distribution `pattern` for each version of CUDA that has one here."""
    found = {}
    for major in _MAJORS:
        try:
            found[major] = importlib.metadata.version(pattern.format(major))
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def _torch_cuda() -> int | None:
    """The major version of CUDA that torch was built for. Importing torch may be what fails."""
    spec = importlib.util.find_spec("torch")
    try:
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except OSError:
        return None
    found = re.search(r"^cuda\b.*= ['\"](\d+)\.", text, re.M)
    return int(found[1]) if found else None


def extra() -> str:
    """Return the extra whose plug-in fits the installed torch."""
    return f"cuda{major}" if (major := _torch_cuda()) in _MAJORS else "cuda"


def mismatch() -> str | None:
    """Say what doesn't fit and how to mend it, or return `None`."""
    torch, plugins = _torch_cuda(), _installed("jax-cuda{}-plugin")
    cudnns = _installed("nvidia-cudnn-cu{}")
    wanted = torch or max(plugins or cudnns, default=0)
    strays = sorted((plugins.keys() | cudnns.keys()) - {wanted})
    if not strays or not plugins:
        return None
    if wanted not in _MAJORS:
        return (
            f"torch is built for CUDA {wanted}, but XLA's plug-in is for CUDA {max(plugins)}. "
            "Install a torch that is built for that."
        )
    facts = [f"torch is built for CUDA {torch}"] if torch else []
    facts.append(f"XLA's plug-in is for CUDA {' and '.join(map(str, plugins))}")
    names = [f"jax-cuda{x}-{part}" for x in strays if x in plugins for part in ("plugin", "pjrt")]
    names += [f"nvidia-cudnn-cu{x}" for x in strays if x in cudnns]
    steps = [f"pip uninstall {' '.join(names)}"]
    if len(cudnns) > 1:  # uninstalling one deletes the files of both
        facts.append("the cuDNN of one version has overwritten that of the other")
        own = f"nvidia-cudnn-cu{wanted}=={cudnns[wanted]}"
        steps.append(f"pip install --force-reinstall --no-deps {own}")
    steps.append(f'pip install ".[cuda{wanted}]"')
    return f"{'; '.join(facts)}. In a clone of hotloop, run: {' && '.join(steps)}"


def summary() -> str:
    """One line for `hotloop doctor`."""
    if (problem := mismatch()) is not None:
        return f"MISMATCH: {problem}"
    torch, plugin = _torch_cuda(), max(_installed("jax-cuda{}-plugin"), default=None)
    return f"torch's is {torch or 'none'}, and that of XLA's plug-in is {plugin or 'none'}"
