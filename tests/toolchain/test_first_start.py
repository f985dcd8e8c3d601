"""What a first start installs and compiles, which depends on what the user asks for."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hotloop
from hotloop import _toolchain
from hotloop._host import _choice
from hotloop._toolchain import _depot, _steps
from support.processes import python, run, scratch_cache
from support.pythoncall import as_own_environment

pytestmark = pytest.mark.host_independent

README = (Path(__file__).parents[2] / "README.md").read_text()
EXAMPLE = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]
DEFAULTS = dict.fromkeys(
    ["HOTLOOP_HOST", "HOTLOOP_PRECOMPILE", *(x for x in os.environ if x.startswith("PYTHON_JULIA"))]
)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_JULIA", _toolchain.find_julia().executable)
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path / "cache"))
    for name in DEFAULTS:
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


def pretend(monkeypatch, system, machine, version):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(os, "confstr", lambda name: version)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: f"{version}\n")


@pytest.mark.parametrize(
    ("system", "machine", "version", "message"),
    [
        ("win32", "AMD64", None, "win32-amd64.*WSL 2"),
        ("darwin", "x86_64", "26.5", "no build for darwin x86_64.*Apple silicon"),
        ("darwin", "arm64", "15.7.1", "macOS 26.5 or later.*has macOS 15.7.1. Update macOS"),
        ("darwin", "arm64", "26.4", "macOS 26.5 or later.*has macOS 26.4"),
        ("linux", "x86_64", "glibc 2.31", "glibc 2.35 or later.*has glibc 2.31"),
        ("linux", "aarch64", "glibc 2.34", "glibc 2.35 or later.*has glibc 2.34"),
        ("linux", "x86_64", None, "another C library"),
    ],
)
def test_a_gradient_is_refused_before_any_download_where_enzyme_cannot_run(
    empty_cache, monkeypatch, system, machine, version, message
):
    pretend(monkeypatch, system, machine, version)
    with pytest.raises(hotloop.SetupError, match=message):
        hotloop._bridge.compile_program("embedding_grad")
    with pytest.raises(hotloop.SetupError, match=message):
        hotloop.embed([["cats", "purr"]] * 9, progress=False)
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    "system",
    [("darwin", "arm64", "26.5"), ("darwin", "arm64", "27.0"), ("linux", "aarch64", "glibc 2.35")],
)
def test_enzyme_is_not_refused_where_it_can_run(empty_cache, monkeypatch, system):
    pretend(monkeypatch, *system)
    assert _toolchain.enzyme_obstacle() is None


@pytest.mark.parametrize("confstr", ["os.confstr", "lambda name: 'glibc 2.17'"])
def test_fuse_installs_no_enzyme_and_needs_none(tmp_path, confstr):
    variables = scratch_cache(tmp_path, enzyme=False, depots=True) | {"HOTLOOP_HOST": "libjulia"}
    python(f"os.confstr = {confstr}\n{EXAMPLE}\nassert losses[-1] < losses[0] / 9", **variables)
    assert not list(tmp_path.glob("*/enzyme*"))


def test_the_start_is_quick_until_everything_has_been_compiled(empty_cache, monkeypatch):
    monkeypatch.setattr(_depot, "run_step", lambda *_, **__: None)
    julia = _choice.quick_launcher("auto").julia
    assert _choice.quick_launcher("libjulia").name == "libjulia"
    assert _choice.quick_launcher("juliacall") is None
    assert not _toolchain.starts_quickly(julia._replace(version="1.11.7"))
    assert _choice.quick_launcher("auto").admits_juliacall
    assert not _choice.quick_launcher("libjulia").admits_juliacall
    options = ("PYTHON_JULIACALL_PROJECT", "PYTHON_JULIACALL_THREADS", "PYTHON_JULIAPKG_EXE")
    for name in (*options, "HOTLOOP_PRECOMPILE"):
        with monkeypatch.context() as changed:
            changed.setenv(name, "1")
            assert _choice.quick_launcher("auto") is None
    _toolchain.precompile(julia)
    assert _choice.quick_launcher("auto") is None


def test_a_step_shows_progress_in_a_log_and_a_failure_ends_its_other_commands(monkeypatch, capsys):
    monkeypatch.setattr(_steps, "_REPORT_SECONDS", 0.01)
    _toolchain.run_step("working", ["sh", "-c", "echo halfway; sleep 1"], ["true"], advice="")
    assert re.search(r"^hotloop: +\[00:0\d\] halfway$", capsys.readouterr().err, re.MULTILINE)
    with pytest.raises(_toolchain.StepError, match=r"the cause\s+Mend it"):
        failing = ["sh", "-c", "echo the cause; exit 3"]
        _toolchain.run_step("working", ["sleep", "9999"], failing, advice="Mend it.")


SEEDED = f"import torch; torch.manual_seed(0)\n{EXAMPLE}\nprint(losses.tolist())"


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """The variables of a cache that has had a quick start, and what that first process printed."""
    variables = scratch_cache(tmp_path_factory.mktemp("quick")) | DEFAULTS
    variables |= {"JULIA_PKG_OFFLINE": "true"}
    return variables, python(SEEDED, **variables)


@pytest.mark.slow
@pytest.mark.long
def test_a_quick_start_runs_optimised_kernels_and_still_serves_the_models(quick):
    variables, first = quick
    second = python(SEEDED, **variables)
    assert "step 2 of 2" in first.stderr
    assert second.stderr == ""
    assert first.stdout == second.stdout == python(SEEDED).stdout

    (planner,) = variables["HOTLOOP_CACHE"].glob("*/depots/*/compiled/*/HotLoopPlanner.so")
    if shutil.which("nm"):
        functions = set(re.findall(r"julia_(\w+)_\d+", run("nm", planner).stdout))
        assert "compile_step" in functions
        assert not functions & {"execute", "sweep", "perform", "take_steps", "best_schedule"}

    both = python(f"{EXAMPLE}\ngradient(); new_agent().update(3)", **variables)
    assert both.stderr.count("Run `hotloop doctor` once") == 1


@pytest.mark.slow
@pytest.mark.long
def test_juliacall_joins_a_quick_start_if_it_can_run_and_fuse_goes_on_either_way(quick):
    variables, _ = quick
    more = "from_threads(lambda _: update.run(xs, xs.sum(-1, keepdim=True)))"
    refused = """
import pytest
with pytest.raises(hotloop.SetupError, match="because .*registry.*JULIA_PKG_OFFLINE"):
    hotloop.julia()
with pytest.raises(ImportError, match="registry can't be reached"):
    import juliacall
"""
    python(f"{EXAMPLE}{refused}{more}", **variables)

    (tools,) = variables["HOTLOOP_CACHE"].glob("*/juliacall")
    shutil.rmtree(tools)
    as_own_environment(tools)
    joined = """
from juliacall import Main
assert list(Main.seval("using HotLoop; gradient(w -> sum(w .^ 2), Float32[1, 2])")) == [2, 4]
assert Main.seval("f -> pyconvert(Int, f(20)) + 1")(lambda x: 2 * x) == 41
Main.GC.gc()
assert dict(os.environ) == before
"""
    for first in ("hotloop.julia()", "import juliacall"):
        python(f"{EXAMPLE}before = dict(os.environ)\n{first}{joined}{more}", **variables)
