"""The distributions, built from a copy of the checkout and used far from it."""

import importlib.metadata
import shutil
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from hotloop._toml import tomllib
from support.processes import run, scratch_cache

pytestmark = [pytest.mark.host_independent, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]


def files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it stands, committed to a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    """A wheel that was built from the sdist, installed."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    run(*PIP_INSTALL, "--no-compile", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


def test_the_wheel_carries_julia_without_its_tests(repository, installed):
    sources = files(repository / "julia")
    expected = {name: text for name, text in sources.items() if not name.startswith("test/")}
    assert files(installed / "hotloop" / "_julia") == expected
    assert (installed / "hotloop" / "py.typed").exists()


def test_the_broad_extras_leave_out_only_what_python_3_10_lacks(installed):
    (wheel,) = importlib.metadata.distributions(path=[str(installed)])

    def needs(python, *extras):
        settings = [{"python_version": python, "extra": x} for x in extras]
        marked = (x for x in map(Requirement, wheel.requires) if x.marker)
        return {(x.name, x.specifier) for x in marked if any(map(x.marker.evaluate, settings))}

    others = {"all", "check", "cuda", "cuda12", "cuda13", "dev"}
    parts = set(wheel.metadata.get_all("Provides-Extra")) - others
    assert needs("3.11", "all") == needs("3.11", *parts)
    assert needs("3.11", "xla") <= needs("3.11", "check")
    assert not dict(needs("3.10", "all", "check")).keys() & {"jax", "jaxlib", "optax", "ray"}


def test_a_git_url_installs_the_same_files(repository, installed, tmp_path):
    run(*PIP_INSTALL, "--no-compile", "--target", tmp_path, f"git+{repository.as_uri()}")
    assert files(tmp_path / "hotloop") == files(installed / "hotloop")


def test_an_editable_install_runs_the_checkouts_julia(repository, tmp_path):
    run(*PIP_INSTALL, "--target", tmp_path, "--editable", repository)
    code = (
        f"import site, sys; known = len(sys.path); site.addsitedir({str(tmp_path)!r});"
        "sys.path[:0] = sys.path[known:];"
        "from hotloop import _toolchain; print(_toolchain.julia_package())"
    )
    found = run(sys.executable, "-B", "-c", code, cwd=tmp_path, PYTHONPATH=None).stdout
    assert found.strip() == str(repository / "julia")


@pytest.mark.long
def test_the_wheel_works_without_writing_to_its_install(installed, tmp_path):
    # Permissions would not stop root, so the files are compared instead.
    before = files(installed)
    variables = scratch_cache(tmp_path / "cache") | {"PYTHONPATH": installed}
    variables |= {
        "PYTHONDONTWRITEBYTECODE": "1",
        "HOME": tmp_path / "home",
        "HOTLOOP_PRECOMPILE": "0",
    }
    report = run(installed / "bin" / "hotloop", "doctor", cwd=tmp_path, **variables).stdout
    assert "self-check  ok" in report
    (stamp,) = tmp_path.glob("cache/*/depots/*/hotloop.json")
    assert str(installed) in stamp.read_text()
    assert files(installed) == before
    assert not (tmp_path / "home").exists()


def test_the_versions_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    julia = tomllib.loads((ROOT / "julia" / "Project.toml").read_text())
    assert julia["version"] == project["version"]
