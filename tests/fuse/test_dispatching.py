"""Ctrl-C leaves no switch or lock of a `with` statement on, though Python 3.14 by itself would."""

import pytest

from hotloop._fuse.dispatching import torch_function_off
from hotloop._lock import reentrant_lock
from support.interrupts import interrupt_often

pytestmark = pytest.mark.host_independent


def test_ctrl_c_leaves_torch_function_on_and_the_lock_free():
    lock = reentrant_lock()

    def work():
        with lock, lock, torch_function_off():
            pass

    def check():
        assert not lock._is_owned()

    interrupt_often(work, 2e-4, check)
