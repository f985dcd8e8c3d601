"""Showing, pruning and clearing a cache folder of the test's own."""

import json
import os
import runpy
import sys
import time

import pytest

from hotloop import _toolchain
from hotloop._cli import main
from hotloop._toolchain import _depot
from support.processes import finish, started, wait_for

pytestmark = pytest.mark.host_independent

HOLD = """
import pathlib, sys
from hotloop import _toolchain
_toolchain.hold(pathlib.Path(sys.argv[1]))
print("held", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path / "cache"))
    return _toolchain.tools_folder()


def filled(folder, days=0, package=None):
    """Make a folder of about 2 MB that was last used `days` ago."""
    folder.mkdir(parents=True)
    (folder / "data").write_bytes(os.urandom(2_000_000))
    if package is not None:
        (folder / "hotloop.json").write_text(json.dumps({"package": str(package)}))
    (folder / "in-use").touch()
    os.utime(folder / "in-use", (time.time() - days * 86400,) * 2)
    return folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_compiling_prunes_the_depots_that_are_idle_or_orphaned(tools, tmp_path, monkeypatch):
    for name, days, package in [
        ("recent", 29, tmp_path),
        ("idle", 31, tmp_path),
        ("just-orphaned", 0.5, tmp_path / "gone"),
        ("orphaned", 2, tmp_path / "gone"),
        ("never-finished", 2, None),
        ("half-removed.0a.discarded", 0, tmp_path),
    ]:
        filled(tools / "depots" / name, days, package)
    old_julia = filled(tools / "julia-1.10.0-official", 400)
    monkeypatch.setattr(_depot, "run_step", lambda *_, **__: None)
    new = _toolchain.precompile(_toolchain.Julia("1.12.5", "/bin", "/lib", "test"))
    assert names(tools / "depots") == sorted([new.name, "recent", "just-orphaned"])
    assert old_julia.exists()


def test_what_a_running_process_uses_is_kept_until_it_ends(tools, capsys):
    used, free = filled(tools / "depots" / "used"), filled(tools / "depots" / "free", 40)
    with started(sys.executable, "-c", HOLD, used) as user:
        wait_for(user.stdout, "held")
        os.utime(used / "in-use", (0, 0))
        for action in (["prune"], ["clear", "all"]):
            assert main(["cache", *action]) == 0
            assert "depots/used, which is in use" in capsys.readouterr().out
            assert (used / "data").exists() and not free.exists()
        finish(user)
    assert main(["cache", "prune"]) == 0
    assert names(tools / "depots") == []


def test_a_folder_that_an_installer_is_filling_is_kept(tools):
    folder = filled(tools / "enzyme-0.0.16")
    installer = runpy.run_path(_toolchain.julia_package() / "deps" / "install.py")
    with installer["workspace"](folder) as scratch:
        main(["cache", "clear", "tools"])
        assert folder.exists() and scratch.exists()


def test_a_folder_that_is_made_again_after_its_removal_is_held_again(tools):
    folder = tools / "depots" / "depot"
    _toolchain.hold(folder, create=True)
    folder.rename(tools / "elsewhere")
    _toolchain.hold(folder, create=True)
    main(["cache", "clear"])
    assert folder.exists()


@pytest.mark.parametrize(
    ("kind", "removed"),
    [
        ([], {"depot", "derivatives"}),
        (["compiled"], {"depot"}),
        (["derivatives"], {"derivatives"}),
        (["tools"], {"julia-1.12.5-official", "enzyme-0.0.16", "key"}),
        (["all"], {"depot", "derivatives", "julia-1.12.5-official", "enzyme-0.0.16", "key"}),
    ],
)
def test_clearing_removes_its_kind_and_nothing_of_the_users(tools, kind, removed, capsys):
    ours = ["depots/depot", "julia-1.12.5-official", "enzyme-0.0.16", "juliacall/key"]
    others = ["../derivatives", "../derivatives-of-mine", "../other-platform/depots/theirs"]
    folders = [filled((tools / name).resolve()) for name in ours + others]
    assert main(["cache", "clear", *kind]) == 0
    assert {folder.name for folder in folders if not folder.exists()} == removed
    assert f"freed {2 * len(removed)} MB" in capsys.readouterr().out


def test_clearing_a_link_leaves_what_it_points_to(tools, tmp_path):
    target = filled(tmp_path / "shared")
    tools.mkdir(parents=True)
    (tools / "enzyme-0.0.16").symlink_to(target)
    main(["cache", "clear", "all"])
    assert names(tools) == [] and (target / "data").exists()


def test_showing_lists_sizes_and_states_and_changes_nothing(tools, tmp_path, capsys):
    assert main(["cache"]) == 0
    assert not tools.parent.exists()
    filled(tools / "depots" / "old", 31, tmp_path)
    filled(tools / "enzyme-0.0.16", 3.5)
    _toolchain.hold(filled(tools / "julia-1.12.5-official", 9))
    before = sorted(tmp_path.rglob("*"))
    capsys.readouterr()
    assert main(["cache", "show"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        str(tools.parent),
        f"2 MB tools used 3 days ago {tools.name}/enzyme-0.0.16",
        f"2 MB tools in use {tools.name}/julia-1.12.5-official",
        f"2 MB compiled stale {tools.name}/depots/old, from {tmp_path}",
        "6 MB in all",
    ]
    assert sorted(tmp_path.rglob("*")) == before


def test_a_file_is_not_shown_as_an_empty_cache(tools, capsys):
    tools.parent.touch()
    assert main(["cache"]) == 1
    assert "is a file" in capsys.readouterr().err
