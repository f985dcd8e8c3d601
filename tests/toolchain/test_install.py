"""Finding, installing and precompiling, each in a cache folder of the test's own."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import hotloop
from hotloop import _toolchain
from support.processes import finish, python, run, scratch_cache, script, started, wait_for

pytestmark = pytest.mark.host_independent

FIND_ENZYME = "print(*hotloop._toolchain.find_enzyme(), sep='\\n')"
PRECOMPILE = "from hotloop._toolchain import *; print(precompile(find_julia()))"
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": None, "PIP_CONFIG_FILE": os.devnull}


@pytest.fixture
def julia():
    return _toolchain.find_julia()


@pytest.fixture
def empty_cache(julia, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HOTLOOP_JULIA", raising=False)
    return tmp_path / "cache"


def run_julia(julia, code, **options):
    depots = _toolchain.depot_path(_toolchain.precompile(julia), julia)
    command = [julia.executable, "--startup-file=no", f"--project={_toolchain.julia_package()}"]
    return run(*command, "-e", code, JULIA_DEPOT_PATH=os.pathsep.join(depots), **options)


def fake_julia(folder: Path, body: str) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "julia").write_text(f"#!/bin/sh\n{body}\n")
    (folder / "julia").chmod(0o755)
    return folder / "julia"


def small_checkout(folder: Path) -> Path:
    """A copy of the Python package, beside a HotLoop.jl that compiles in no time."""
    shutil.copytree(Path(hotloop.__file__).parent, folder / "pyservice" / "hotloop")
    (folder / "julia" / "src").mkdir(parents=True)
    shutil.copy(_toolchain.julia_package() / "Project.toml", folder / "julia")
    (folder / "julia" / "src" / "HotLoop.jl").write_text("module HotLoop end")
    return folder / "pyservice"


def test_hotloop_julia_beats_path_which_beats_the_private_julia(
    julia, empty_cache, tmp_path, monkeypatch
):
    launcher = fake_julia(tmp_path / "bin", f'exec "{julia.executable}" "$@"')
    monkeypatch.setenv("PATH", str(launcher.parent), prepend=os.pathsep)
    assert _toolchain.find_julia() == julia._replace(origin="PATH")
    monkeypatch.setenv("HOTLOOP_JULIA", str(launcher))
    assert _toolchain.find_julia() == julia._replace(origin="HOTLOOP_JULIA")


def test_an_unsuitable_julia_on_path_is_asked_once_and_passed_over(
    julia, empty_cache, tmp_path, monkeypatch
):
    old = fake_julia(tmp_path / "bin", f"echo >> '{tmp_path}/asked'; printf '1.9.4\\0/a\\0/b'")
    monkeypatch.setenv("PATH", str(old.parent), prepend=os.pathsep)
    private = _toolchain.tools_folder() / "julia-1.12.5-official"
    private.mkdir(parents=True)
    fake_julia(private / "bin", f'exec "{julia.executable}" "$@"')
    (private / "complete").touch()
    assert _toolchain.find_julia().origin == _toolchain.find_julia().origin == "official"
    assert (tmp_path / "asked").read_text() == "\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, "not an executable file"),
        ("echo hello", "is not Julia"),
        ("echo broken >&2; exit 1", r"does not run \(broken\)"),
        (r"printf '1.9.4\0/a\0/b'", "is Julia 1.9.4, and hotloop needs 1.10"),
        (r"printf '1.12.0\0/a\0/b'", "does not start inside Python"),
    ],
)
def test_a_wrong_hotloop_julia_is_explained(empty_cache, tmp_path, monkeypatch, body, message):
    path = fake_julia(tmp_path / "bin", body) if body else tmp_path / "missing"
    monkeypatch.setenv("HOTLOOP_JULIA", str(path))
    with pytest.raises(hotloop.HotloopError, match=f"HOTLOOP_JULIA is .*{message}"):
        _toolchain.find_julia()


def test_a_warm_start_runs_no_child_and_says_nothing():
    python("gradient()")
    result = python("""
        def forbid(event, arguments):
            assert event != "subprocess.Popen", arguments
        sys.addaudithook(forbid)
        gradient()
        assert not {"rattler", "tqdm", "filelock"} & set(sys.modules)
    """)
    assert result.stderr == ""


def test_edits_are_noticed_and_checkouts_do_not_disturb_each_other(tmp_path):
    variables = scratch_cache(tmp_path / "cache")
    one, two = small_checkout(tmp_path / "one"), small_checkout(tmp_path / 'a "$b"')

    def compiles(checkout):
        return "compiling HotLoop" in python(PRECOMPILE, PYTHONPATH=checkout, **variables).stderr

    assert [compiles(one), compiles(two), compiles(one)] == [True, True, False]
    (one.parent / "julia/src/HotLoop.jl").write_text('module HotLoop error("edited") end')
    assert "edited" in python(PRECOMPILE, PYTHONPATH=one, status=1, **variables).stderr
    assert not compiles(two)

    for record in (tmp_path / "cache").glob("*/[dp]*/**/*.json"):
        record.write_text("{")
    assert [compiles(two), compiles(two)] == [True, False]


def test_a_cache_for_several_processors_survives_an_images_layers(tmp_path, monkeypatch):
    package = small_checkout(tmp_path).parent / "julia"
    for name, value in scratch_cache(tmp_path / "cache").items():
        monkeypatch.setenv(name, str(value))
    steps = []
    monkeypatch.setattr(_toolchain._depot, "julia_package", lambda: package)
    monkeypatch.setattr(_toolchain._depot, "run_step", lambda title, *_, **__: steps.append(title))

    def compiles(processor, targets):
        monkeypatch.setattr(_toolchain._platform, "_this_processor", lambda: processor)
        monkeypatch.setenv("JULIA_CPU_TARGET", targets)
        steps.clear()
        _toolchain.precompile(_toolchain.find_julia())
        return bool(steps)

    assert compiles("builder", "generic;haswell")
    for path in package.rglob("*"):
        os.utime(path, (0, 0))
    assert not compiles("server", "generic;haswell")
    assert compiles("server", "generic")
    for targets in ("", "native"):
        assert [compiles(name, targets) for name in ("one", "two", "one")] == [True, True, False]


@pytest.mark.skipif(not shutil.which("gcc") or sys.platform != "linux", reason="needs GNU's linker")
def test_a_library_can_be_made_to_forgo_an_executable_stack(tmp_path):
    for flag in ("execstack", "noexecstack"):
        options = ["-shared", "-nostdlib", f"-Wl,-z,{flag},--build-id=none"]
        run("gcc", *options, "-x", "c", os.devnull, "-o", tmp_path / flag)
    asking, linked_without = tmp_path / "execstack", (tmp_path / "noexecstack").read_bytes()
    assert asking.read_bytes() != linked_without
    installer = runpy.run_path(_toolchain.julia_package() / "deps" / "install.py")
    installer["forgo_executable_stack"](asking)
    assert asking.read_bytes() == linked_without


def test_an_unwritable_cache_is_explained(tmp_path):
    (tmp_path / "file").touch()
    result = python("gradient()", HOTLOOP_CACHE=tmp_path / "file" / "cache", status=1)
    assert "SetupError: Can't write to" in result.stderr


def test_an_empty_cache_without_a_network_is_explained(tmp_path):
    result = python("gradient()", HOTLOOP_CACHE=tmp_path, status=1, **OFFLINE)
    assert "point HOTLOOP_CACHE at a folder" in result.stderr


@pytest.mark.slow
def test_enzymes_install_survives_ctrl_c_and_a_rival_then_works_offline(tmp_path):
    variables = scratch_cache(tmp_path, enzyme=False, depots=True)
    interrupted = script("""
        import glob
        def interrupt():
            while not glob.glob(os.environ["HOTLOOP_CACHE"] + "/*/enzyme-*.partial/*.txt"):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            gradient()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        input()
        gradient()
    """)
    with started(*interrupted, **variables) as first:
        wait_for(first.stdout, "interrupted")
        assert not list(tmp_path.glob("*/enzyme-*/enzyme_call.so"))
        with started(*script("gradient()"), **variables) as rival:
            wait_for(rival.stderr, "installing Enzyme")
            print(file=first.stdin, flush=True)
            finish(first)
            finish(rival)
    assert not list(tmp_path.glob("*/*.partial"))
    assert python("gradient(dim=7)", **variables, **OFFLINE).stderr == ""


@pytest.mark.slow
def test_julia_alone_installs_enzyme_where_python_finds_it(julia, tmp_path):
    variables = {"HOTLOOP_CACHE": None, "XDG_CACHE_HOME": tmp_path}
    code = "using HotLoop; foreach(println, HotLoop.enzyme_toolchain())"
    failure = run_julia(julia, code, PATH=tmp_path, status=1, **variables)
    assert "no Python 3.8 or later" in failure.stderr

    found = run_julia(julia, code, PATH=Path(sys.executable).parent, **variables).stdout
    assert f"{tmp_path}/hotloop/" in found
    assert python(FIND_ENZYME, **variables, **OFFLINE).stdout == found


@pytest.mark.slow
def test_another_python_gets_a_private_311_for_enzyme(tmp_path):
    candidates = [sys.executable] if sys.version_info[:2] != (3, 11) else []
    candidates += Path.home().glob(".pyenv/versions/3.1[0234]*/bin/python")
    if not candidates:
        pytest.skip("needs a Python other than 3.11")
    folder = tmp_path / "enzyme"
    folder.mkdir()
    (folder / "enzyme_call.so").symlink_to(_toolchain.find_enzyme().library)
    installer = _toolchain.julia_package() / "deps" / "install.py"
    run(candidates[0], installer, "enzyme", folder, _toolchain.ENZYME_VERSION)
    assert (folder / "python").resolve().is_relative_to(tmp_path)
    assert run(folder / "python", "--version").stdout.startswith("Python 3.11.")
