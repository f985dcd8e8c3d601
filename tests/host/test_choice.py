"""Which host runs Julia, and living with a juliacall that the user started."""

import contextlib
import json
import os
import socket
import sys

import pytest

import hotloop
from hotloop import _host
from support.processes import python, run, scratch_cache
from support.pythoncall import imported_first_variables, juliacall_variables

picks_its_own = pytest.mark.host_independent
SHOW_HOST = "gradient(); host = hotloop._host.start(); print(host.name, host.reason)"
NO_PROJECT = dict.fromkeys(["HOTLOOP_HOST", "PYTHON_JULIACALL_PROJECT", "PYTHON_JULIACALL_EXE"])


@pytest.fixture(scope="module")
def juliacall():
    return {**juliacall_variables(), "HOTLOOP_HOST": None}


def test_the_requested_host_runs():
    assert _host.start() is _host.start()
    assert _host.start().name == os.environ["HOTLOOP_HOST"]
    assert ("juliacall" in sys.modules) == (_host.start().name == "juliacall")


def test_doctor_reports_the_host_and_checks_a_gradient():
    output = run(sys.executable, "-m", "hotloop", "doctor").stdout
    report = dict(line.split(maxsplit=1) for line in output.splitlines())
    assert report["host"].startswith(os.environ["HOTLOOP_HOST"])
    assert report["self-check"].startswith("ok")
    assert "0.0.16" in report["enzyme"]
    assert "threads" in report["engine"]


@picks_its_own
def test_doctor_fails_on_a_wrong_gradient(monkeypatch, capsys):
    from hotloop._cli import main

    real = hotloop.embedding_grad
    monkeypatch.setattr(
        hotloop, "embedding_grad", lambda *a, **k: [x * 1.01 for x in real(*a, **k)]
    )
    assert main(["doctor"]) == 1
    assert "self-check failed" in capsys.readouterr().err


@picks_its_own
def test_doctor_explains_a_misspelt_host_without_a_traceback():
    result = run(sys.executable, "-m", "hotloop", "doctor", HOTLOOP_HOST="pycall", status=1)
    assert "HOTLOOP_HOST is 'pycall'" in result.stderr
    assert "Traceback" not in result.stderr


@picks_its_own
def test_an_unreachable_registry_means_libjulia_and_is_remembered_for_a_day(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = NO_PROJECT | scratch_cache(tmp_path, depots=True)
        variables["JULIA_PKG_SERVER"] = f"http://127.0.0.1:{closed.getsockname()[1]}"

        first, second = python(SHOW_HOST, **variables), python(SHOW_HOST, **variables)
        assert first.stdout == second.stdout
        assert first.stdout.startswith("libjulia Julia's package registry can't be reached")
        assert "looking for PythonCall" in first.stderr
        assert second.stderr == ""

        (verdict,) = tmp_path.glob("*/juliacall/*/*.json")
        record = json.loads(verdict.read_text())
        verdict.write_text(json.dumps(record | {"time": record["time"] - 25 * 3600}))
        assert "looking for PythonCall" in python(SHOW_HOST, **variables).stderr

        forced = python("gradient()", status=1, **variables | {"HOTLOOP_HOST": "juliacall"})
        assert "looking for PythonCall" in forced.stderr
        assert "SetupError: HOTLOOP_HOST is 'juliacall', but" in forced.stderr


@picks_its_own
def test_another_registry_retries_a_failure_and_leaves_a_success_alone(tmp_path, monkeypatch):
    for name, value in scratch_cache(tmp_path).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHON_JULIACALL_PROJECT", str(tmp_path))
    tried = []

    def try_import(project, variables):
        tried.append(os.environ["JULIA_PKG_SERVER"])
        if tried[-1] == "broken":
            raise hotloop.SetupError("it failed")

    monkeypatch.setattr(_host._environment, "_try_import", try_import)
    # Under libjulia, this process may no longer look for juliacall.
    monkeypatch.setattr(_host._environment, "_pythoncall_version", lambda: "0.9")
    for server in ("broken", "broken", "mirror", "another"):
        monkeypatch.setenv("JULIA_PKG_SERVER", server)
        with contextlib.suppress(_host._environment.UnavailableError):
            _host._environment.prepare(retry=False)
    assert tried == ["broken", "mirror"]


@picks_its_own
def test_a_broken_juliacall_environment_falls_back_to_libjulia(tmp_path):
    variables = NO_PROJECT | scratch_cache(tmp_path / "cache", depots=True)
    variables |= {"PYTHON_JULIACALL_PROJECT": tmp_path, "JULIA_LOAD_PATH": "@:@stdlib"}
    for _ in ("tried", "remembered"):
        result = python(SHOW_HOST, **variables)
        assert result.stdout.startswith(f"libjulia juliacall failed to start in {tmp_path}")
        assert "running Julia through libjulia, because" in result.stderr
        assert 'run Pkg.add(name = "PythonCall"' in result.stderr


@picks_its_own
def test_under_libjulia_asking_for_juliacall_is_an_error_not_a_crash():
    python(
        """
        import pytest
        with pytest.raises(hotloop.HotloopError, match="needs juliacall"):
            hotloop.julia()
        with pytest.raises(ImportError, match="before the first hotloop call"):
            import juliacall
        gradient()
        """,
        HOTLOOP_HOST="libjulia",
    )


@picks_its_own
def test_juliacall_is_the_default_and_stays_usable_beside_hotloop_threads(juliacall):
    python(
        """
        assert hotloop.julia().ENZYME_VERSION == "0.0.16"
        from juliacall import Main
        assert Main.seval("Threads.nthreads()") == 1
        loaded = Main.seval("[id.name for id in keys(Base.loaded_modules)]")
        assert "PythonCall" in loaded and not {"CondaPkg", "Pkg", "OpenSSL_jll"} & set(loaded)
        def work(i):
            if i > 0:  # juliacall's own objects serve one thread at a time.
                return new_agent().update(20)
            Main.GC.gc(False)
            return Main.sum(np.full(3, 2.0))
        assert from_threads(work)[0] == 6
        """,
        **juliacall,
    )


@picks_its_own
@pytest.mark.slow
def test_hotloop_joins_a_juliacall_that_the_user_started():
    python(
        """
        import pytest
        def refused(_):
            with pytest.raises(hotloop.HotloopError, match="only the thread that imported it"):
                gradient()

        os.environ["HOTLOOP_HOST"] = "libjulia"
        with pytest.raises(hotloop.HotloopError, match="already started Julia"):
            gradient()
        del os.environ["HOTLOOP_HOST"]

        from_threads(refused)
        gradient()
        from_threads(refused)
        assert np.isfinite(new_agent().update(20)["critic_loss"]).all()
        assert hotloop._host.start().reason == "it was already imported"
        assert juliacall.Main.nameof(hotloop.julia()) == juliacall.Main.Symbol("HotLoop")
        """,
        first="import juliacall",
        HOTLOOP_HOST=None,
        **imported_first_variables(),
    )
