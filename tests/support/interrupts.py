"""Interrupting work at random moments, as Ctrl-C would."""

import signal

import numpy as np
import pytest
import torch


def interrupt_often(work, longest, check=lambda: None):
    """A hundred times, repeat `work` for up to `longest` seconds, interrupt it, and `check`."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, longest, 100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, 1)  # again, if a finaliser ate it
                while True:
                    work()
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert torch._C._is_torch_function_enabled()
            check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
