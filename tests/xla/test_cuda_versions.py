"""Naming a torch and a plug-in that are for different versions of CUDA."""

import importlib.util
from types import SimpleNamespace

import pytest

from hotloop._xla import cuda_versions

pytestmark = pytest.mark.host_independent


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put the metadata of a torch for CUDA `version`, and of other distributions, on the path."""

    def install(version, *names):
        (tmp_path / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {version!r}\n")
        spec = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
        for name in names:
            folder = tmp_path / f"{name.replace('-', '_')}-9.1.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 9.1\n")
        monkeypatch.setattr("sys.path", [str(tmp_path)])

    return install


@pytest.mark.parametrize(
    "packages",
    [
        ("12.8", "jax-cuda12-plugin", "nvidia-cudnn-cu12"),
        ("13.0", "jax-cuda13-plugin", "nvidia-cudnn-cu13"),
        ("12.8", "nvidia-cudnn-cu12"),
        (None, "jax-cuda12-plugin", "nvidia-cudnn-cu12"),
        (None,),
    ],
)
def test_one_version_of_cuda_is_no_mismatch(install, packages):
    install(*packages)
    assert cuda_versions.mismatch() is None
    assert "MISMATCH" not in cuda_versions.summary()


def test_an_overwritten_cudnn_is_named_with_its_cure(install):
    install("12.8", "nvidia-cudnn-cu12", "jax-cuda13-plugin", "nvidia-cudnn-cu13")
    said = cuda_versions.summary()
    assert said.startswith("MISMATCH: torch is built for CUDA 12; XLA's plug-in is for CUDA 13")
    assert said.endswith(
        "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt nvidia-cudnn-cu13 && pip install "
        '--force-reinstall --no-deps nvidia-cudnn-cu12==9.1 && pip install ".[cuda12]"'
    )


def test_a_torch_for_a_cuda_that_xla_lacks_is_named(install):
    install("11.8", "jax-cuda12-plugin")
    assert "torch is built for CUDA 11, but" in cuda_versions.mismatch()


@pytest.mark.parametrize(
    ("built", "extra"), [("12.8", "cuda12"), ("13.0", "cuda13"), (None, "cuda")]
)
def test_the_extra_to_install_is_that_of_torchs_cuda(install, built, extra):
    install(built)
    assert cuda_versions.extra() == extra
