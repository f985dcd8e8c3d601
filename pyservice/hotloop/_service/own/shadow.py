"""A copy of a model's arrays as of its last request, and the differences from it.

A step may write anywhere in its tensors, so only a comparison shows what it changed. A difference
holds an array whole under its own name, or else under these:

    NAME#blocks, NAME#data   the numbers of the 64-byte blocks that changed, and their values
    NAME#tail                the values after the last whole block
    NAME#gone                nothing: the array no longer exists
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from hotloop._arrays import Array

_BLOCK_BYTES = 64
_SMALL_BYTES = 2**13  # Up to here, finding the blocks takes longer than storing them all.
_PIECE_WORDS = 2**17
_NOTHING = np.zeros(0, np.uint8)


class Shadow:
    """Its `arrays` are its own."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = {name: np.array(x, order="C") for name, x in arrays.items()}

    def difference(self, arrays: Iterable[tuple[str, Array]]) -> dict[str, Array]:
        """Return what has changed in some of the model's arrays. It may share their memory."""
        found, old_arrays = {}, self.arrays
        for name, new in arrays:
            old = old_arrays.get(name)
            if old is None or old.shape != new.shape or old.dtype != new.dtype:
                found[name] = new
            elif new.nbytes > _SMALL_BYTES:
                found |= _changed_blocks(name, old, np.ascontiguousarray(new))
            elif new.tobytes() != old.tobytes():
                found[name] = new
        return found

    def whole_difference(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return the same for all of the model's arrays."""
        gone = {f"{name}#gone": _NOTHING for name in self.arrays.keys() - arrays.keys()}
        return self.difference(arrays.items()) | gone

    def apply(self, difference: Mapping[str, Array]) -> None:
        """Bring the copy up to date."""
        for key, values in difference.items():
            name, mark, part = key.rpartition("#")
            if not (name and mark):
                self.arrays[key] = np.array(values, order="C")
            elif part == "gone":
                del self.arrays[name]
            elif part == "blocks":
                blocks, tail = _split(self.arrays[name])
                blocks[values], tail[...] = difference[f"{name}#data"], difference[f"{name}#tail"]


def array_of(key: str) -> str:
    """Return the name of the array that an entry of a difference belongs to."""
    return key.rpartition("#")[0] or key


def same(one: Array, other: Array) -> bool:
    """Whether two arrays have the same bits, which `==` can't tell of NaN."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    bits = f"u{one.itemsize}"
    return np.array_equal(one.view(bits), other.view(bits))


def _split(array: Array) -> tuple[Array, Array]:
    flat, width = array.reshape(-1), _BLOCK_BYTES // array.itemsize
    end = len(flat) // width * width
    return flat[:end].reshape(-1, width), flat[end:]


def _changed_blocks(name: str, old: Array, new: Array) -> dict[str, Array]:
    (old_blocks, old_tail), (blocks, tail) = _split(old), _split(new)
    before, after = (x.reshape(-1).view(np.uint64) for x in (old_blocks, blocks))
    places = []
    for start in range(0, len(after), _PIECE_WORDS):
        piece = slice(start, start + _PIECE_WORDS)
        # A block is eight words, so its eight flags can be read as one word.
        flags = (before[piece] != after[piece]).view(np.uint64)
        places.append(np.flatnonzero(flags) + start // 8)
    changed = np.concatenate(places)
    if 2 * len(changed) > len(blocks):
        return {name: new}
    if not len(changed) and tail.tobytes() == old_tail.tobytes():
        return {}
    return {f"{name}#blocks": changed, f"{name}#data": blocks[changed], f"{name}#tail": tail}
