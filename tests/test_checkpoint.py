"""The checkpoint file, whatever model it holds."""

import errno
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import hotloop
from hotloop import _checkpoint

pytestmark = pytest.mark.host_independent

OPTIONS = {"hidden": [3, 4], "lr": 0.1 / 3, "name": "α", "limit": None}
ARRAYS = {
    "flags": np.array([True, False, True]),
    "weights": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "steps": np.array(7),
    "words": np.array([2**64 - 1], np.uint64),
    "empty": np.zeros((0, 3)),
}


@pytest.fixture
def path(tmp_path):
    _checkpoint.write(tmp_path / "model", "Toy", OPTIONS, ARRAYS)
    return tmp_path / "model"


def assert_holds_arrays(found):
    assert found.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_options_and_arrays_come_back(path):
    options, arrays = _checkpoint.read(path, "Toy")
    assert options == OPTIONS
    assert_holds_arrays(arrays)


def test_safetensors_itself_opens_the_file(path):
    assert_holds_arrays(safetensors.numpy.load_file(path))


def test_a_file_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(hotloop.CheckpointError, match="cut short"):
            _checkpoint.read(path, "Toy")


def test_a_changed_bit_in_any_byte_is_refused(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << int(rng.integers(8))
        path.write_bytes(damaged)
        with pytest.raises(hotloop.CheckpointError):
            _checkpoint.read(path, "Toy")


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(OPTIONS),
        b"\xff" * 100,
        safetensors.numpy.save({"weights": np.zeros(3)}),
        safetensors.torch.save({"weights": torch.zeros(3).bfloat16()}, {"format": "pt"}),
    ],
    ids=["pickle", "noise", "bare safetensors", "torch's safetensors"],
)
def test_a_foreign_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(hotloop.CheckpointError, match="not a hotloop checkpoint"):
        _checkpoint.read(path, "Toy")


def test_another_kind_of_model_is_refused(path):
    with pytest.raises(hotloop.CheckpointError, match="kind 'Toy', not 'Embedding'"):
        hotloop.Embedding.load(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    safetensors.numpy.save_file({}, path, {"format": "hotloop", "version": "2"})
    with pytest.raises(hotloop.CheckpointError, match=r"version 2.*Upgrade"):
        _checkpoint.read(path, "Toy")


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), hotloop.HotloopError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch, fault, raised):
    def fail(_):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        _checkpoint.write(path, "Toy", {}, {})
    assert list(path.parent.iterdir()) == [path]
    assert_holds_arrays(_checkpoint.read(path, "Toy")[1])


def test_saving_again_keeps_a_link_and_the_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    _checkpoint.write(link, "Toy", {"new": True}, {})
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert _checkpoint.read(path, "Toy") == ({"new": True}, {})


def test_a_path_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path, "not a regular file"),
        (tmp_path / "pipe", "not a regular file"),
        (tmp_path / "missing" / "model", "No such file"),
        (3, "path is int"),
        ("a\0b", "null character"),
    ]:
        with pytest.raises(hotloop.HotloopError, match=message):
            _checkpoint.read(path, "Toy")
        with pytest.raises(hotloop.HotloopError, match=message):
            _checkpoint.write(path, "Toy", {}, {})
