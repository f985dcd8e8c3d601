"""Recognises the methods of Stable-Baselines3 that hotloop has a quicker form of.

Such a form is right only for the code that it was written from. So a method is known by a checksum
of its statements, and one that a release of SB3 has changed runs as it is.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import zlib
from types import FunctionType

from hotloop.sb3._origin import is_stock

# Compare a changed method with its quicker form before you give it a new `checksum`.
CHECKSUMS = {
    "BaseAlgorithm.predict": 0x669BBC00,
    "BaseBuffer._normalize_obs": 0xF01F1D60,
    "BaseBuffer._normalize_reward": 0x2A96FD10,
    "BaseBuffer.sample": 0x17AB9850,
    "BaseBuffer.to_torch": 0xC8C8CE2D,
    "BasePolicy.predict": 0x469383D8,
    "DummyVecEnv._obs_from_buf": 0x99B2B78B,
    "DummyVecEnv.step_wait": 0x3CD55998,
    "OffPolicyAlgorithm._store_transition": 0xC64486E2,
    "ReplayBuffer._get_samples": 0xDED6832C,
    "ReplayBuffer.add": 0xE1DDC656,
    "ReplayBuffer.sample": 0x15630911,
    "RolloutBuffer.add": 0x95AA339F,
}


def checksum(function: FunctionType) -> int:
    """A checksum of a function's parameters and statements, without comments or docstring."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    assert isinstance(tree, ast.FunctionDef)
    statements = tree.body[ast.get_docstring(tree) is not None :]
    parts = [*(x.arg for x in tree.args.args), *map(ast.unparse, tree.args.defaults + statements)]
    # Python's versions choose other quotes for the same string.
    return zlib.crc32("\n".join(parts).replace('"', "'").encode())


@functools.lru_cache(256)
def _known_as(function: FunctionType) -> str | None:
    name = function.__qualname__
    try:
        is_same = name in CHECKSUMS and is_stock(function) and checksum(function) == CHECKSUMS[name]
    except (OSError, SyntaxError):  # its source is not installed, or has been edited since
        return None
    return name if is_same else None


def is_known(function: object, name: str) -> bool:
    """Whether it is SB3's method `name`, such as "ReplayBuffer.add", as hotloop knows it."""
    return type(function) is FunctionType and _known_as(function) == name


def has_known(target: object, attribute: str, name: str) -> bool:
    """Whether a call of the object's method `attribute` would run that function."""
    function = getattr(type(target), attribute, None)
    is_in_class = type(function) is FunctionType and _known_as(function) == name
    return is_in_class and attribute not in vars(target)
