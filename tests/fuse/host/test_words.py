"""Words of memory show each change to an object, and an unfamiliar layout is never trusted."""

import collections
import mmap
import types

import numpy as np
import pytest
import torch

from hotloop._fuse.host import tensor_words, words
from hotloop._fuse.host.words import Words

pytestmark = pytest.mark.host_independent


def test_a_guessed_address_gives_its_word_or_an_error():
    array = np.array([5, 7], np.uint64)
    assert words.probed_word(array.ctypes.data, 1) == 7
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        gone = np.frombuffer(page, np.uint8).ctypes.data
    for address in (gone, 0, 1, 2**63, 2**64 - 1):
        with pytest.raises(LookupError):
            words.probed_word(address, 1)


@pytest.mark.parametrize("kind", [list, dict, set, collections.OrderedDict, collections.deque])
def test_a_containers_length_is_watched(kind):
    container, watched = kind(dict.fromkeys("ab")), Words()
    assert watched.add_length(container)
    holds = watched.check()
    assert holds()
    container.clear()
    assert not holds()


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self):
        self.first = self.second = 1.5


class Plain:
    pass


@pytest.mark.parametrize(
    ("make", "name", "new"),
    [
        (Slotted, "second", 2.5),
        (Plain, "__class__", type("Other", (), {})),
        (Plain, "__dict__", {}),
        (lambda: types.CellType(1.5), "cell_contents", 2.5),
        (lambda: lambda: 0, "__code__", (lambda: 1).__code__),
        (lambda: lambda: 0, "__defaults__", (1,)),
        (lambda: lambda *, x=1: x, "__kwdefaults__", {"x": 2}),
    ],
)
def test_an_attribute_outside_any_dict_is_watched(make, name, new):
    owner, watched = make(), Words()
    assert watched.add_attribute(owner, name, getattr(owner, name))
    holds = watched.check()
    assert holds()
    setattr(owner, name, new)
    assert not holds()


def test_a_computed_attribute_is_left_to_the_ordinary_check():
    owner = type("Computed", (), {"value": property(lambda self: 1)})()
    assert not Words().add_attribute(owner, "value", 1)


def test_this_torchs_layout_is_recognised():
    assert tensor_words.tensor_fields() is not None


@pytest.mark.parametrize("guess", range(1, 32))
def test_a_wrong_guess_at_autograds_record_is_found_out(monkeypatch, guess):
    """Most of these words are no pointers, so following one blindly would crash."""
    changing, right = tensor_words._changing, tensor_words.tensor_fields()._autograd

    def misled(make, *others):
        return guess if make is tensor_words._new else changing(make, *others)

    monkeypatch.setattr(tensor_words, "_changing", misled)
    assert (tensor_words.tensor_fields.__wrapped__() is not None) == (guess == right)


def test_fields_that_miss_a_change_are_not_used(monkeypatch):
    unseen = (tensor_words._new, torch.Tensor.zero_)
    monkeypatch.setattr(tensor_words, "_CHANGES", [unseen])
    assert tensor_words.tensor_fields.__wrapped__() is None
