"""Every public name describes its arguments, and has an example."""

import pytest

from hotloop import ray_serve
from support.docstrings import undescribed_arguments

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize("name", ray_serve.__all__)
def test_it_has_its_arguments_and_an_example(name):
    public = getattr(ray_serve, name)
    assert undescribed_arguments(public) == []
    assert "Example:" in public.__doc__
