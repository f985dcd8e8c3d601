import contextlib

import pytest

from hotloop._service.own.model import OwnModel
from support.owners import LIMITS, stored_owner


@pytest.fixture
def start(tmp_path):
    """A function that serves an object from one folder, as a server that has just started would."""
    with contextlib.ExitStack() as stack:

        def start(made, name="own"):
            owner = stored_owner(tmp_path / name, own=OwnModel(name, made, LIMITS))
            return stack.enter_context(contextlib.closing(owner))

        yield start
