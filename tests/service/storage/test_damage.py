"""A torn last write is dropped. Damage is never mistaken for one, and loses nothing more."""

import contextlib

import pytest

from support.owners import ask, handle, stored_owner
from support.server import error_of, serving
from support.service_data import (
    ONE_STEP,
    WORDS,
)

pytestmark = pytest.mark.host_independent


@pytest.fixture
def history(tmp_path):
    """The bytes of a journal after a model's creation, and after each of three steps."""
    owner, versions = stored_owner(tmp_path), []
    for request in [("create", WORDS)] + [("train", ONE_STEP)] * 3:
        assert "error" not in ask(owner, *request)
        versions.append((tmp_path / "journal").read_bytes())
    owner.close()
    return versions


def reopened(folder, data):
    (folder / "journal").write_bytes(data)
    return contextlib.closing(stored_owner(folder))


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_a_torn_last_write_is_logged_and_dropped(tmp_path, history, caplog):
    before, last = history[2], history[3][len(history[2]) :]
    tails = [last[:n] for n in range(1, len(last), 37)]
    for tail in [*tails, bytes(len(last)), flipped(last, len(last) - 1), bytes(40) + last[40:]]:
        caplog.clear()
        with reopened(tmp_path, before + tail) as owner:
            assert ask(owner, "describe")["steps"] == 2
            assert "torn last write" in caplog.text
            ask(owner, "train", ONE_STEP)
        assert (tmp_path / "journal").read_bytes() == history[3]


def test_no_cut_or_flipped_bit_loses_a_step_in_silence(tmp_path, history, caplog):
    whole, ends = history[3], [len(x) for x in history]
    cuts = [whole[:n] for n in [*range(0, len(whole), 23), *ends[:3]]]
    flips = [flipped(whole, n) for n in [*range(18), *range(30, len(whole), 17), len(whole) - 1]]
    swapped = whole[: ends[1]] + whole[ends[2] :] + whole[ends[1] : ends[2]]
    for data in [*cuts, *flips, swapped, whole[: ends[2]].ljust(len(whole), b"\0")]:
        caplog.clear()
        with reopened(tmp_path, data) as owner:
            for request in ("describe", None), ("train", ONE_STEP), ("create", WORDS):
                assert ask(owner, *request)["error"]["code"] == "damaged"
        assert "is not served" in caplog.text
        assert (tmp_path / "journal").read_bytes() == data


def test_a_damaged_commit_mark_alone_loses_nothing(tmp_path, history, caplog):
    with reopened(tmp_path, flipped(history[3], 20)) as owner:
        assert ask(owner, "describe")["steps"] == 3
    assert "commit mark is damaged" in caplog.text


def test_a_newer_format_is_named(tmp_path, history):
    with reopened(tmp_path, history[3].replace(b"journal 2", b"journal 3")) as owner:
        assert "newer format" in ask(owner, "describe")["error"]["message"]


@pytest.mark.parametrize(("operation", "steps"), [("recover", 1), ("delete", None)])
def test_recovering_or_deleting_keeps_the_damaged_file(tmp_path, history, operation, steps):
    data = flipped(history[3], len(history[2]) - 1)
    with reopened(tmp_path, data) as owner:
        assert handle(owner, operation).status in (200, 204)
    assert [x.read_bytes() for x in tmp_path.glob("journal.damaged-*")] == [data]
    assert ask(stored_owner(tmp_path), "describe").get("steps") == steps


def test_a_good_copy_put_in_its_place_is_recovered_whole(tmp_path, history):
    with reopened(tmp_path, b"") as owner:
        assert "Nothing can be recovered" in ask(owner, "recover")["error"]["message"]
        (tmp_path / "journal").write_bytes(history[3])
        assert ask(owner, "recover")["steps"] == 3


def test_the_server_names_damaged_models_and_serves_the_others(tmp_path, history):
    models = tmp_path / "state" / "models"
    for name, data in {"good": history[3], "cut": history[3][:-9], "empty": b""}.items():
        (models / name).mkdir(parents=True)
        (models / name / "journal").write_bytes(data)
    (models / "unreadable" / "journal").mkdir(parents=True)
    with serving("--state-dir", models.parent) as (process, client):
        damaged = ["cut", "empty", "unreadable"]
        assert client.get("/v1/models").json() == {"models": ["good"], "damaged": damaged}
        assert all(f"Model '{name}' is not served" in process.said for name in damaged)
        assert client.post("/v1/models/good/train", json=ONE_STEP).is_success
        assert error_of(client.get("/v1/models/cut")) == (507, "damaged", "name")
        assert client.post("/v1/models/cut/recover").json()["steps"] == 2
        assert "\nhotloop_damaged_models 2\n" in client.get("/metrics").text
