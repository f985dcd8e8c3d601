import pytest


@pytest.fixture
def uncompiled(monkeypatch):
    """`fuse` runs its functions eagerly. That is quick, and gives SB3's very numbers."""
    monkeypatch.setenv("HOTLOOP_DISABLE", "1")
