"""Fused steps beside other threads, and under Ctrl-C."""

import builtins
import functools
import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim

import hotloop
from hotloop._fuse.capture import dispatch_mode
from hotloop._fuse.runtime.runners import NativeRunner
from support.fusing import (
    Twins,
    assert_close,
    assert_same,
    batches,
    on_both_back_ends,
    plain,
    state_of,
)

pytestmark = pytest.mark.host_independent
X, Y = batches(8)
FUSE = os.path.dirname(hotloop._fuse.__file__)


@on_both_back_ends
def test_ctrl_c_leaves_whole_steps_and_their_gradient(backend):
    weight, count = nn.Parameter(torch.zeros(256, 256, dtype=torch.float64)), torch.zeros(())
    optimizer = optim.SGD([weight], lr=1.0)

    @hotloop.fuse(backend=backend)
    def step():
        optimizer.zero_grad()
        (weight.sum() * count.add_(1)).backward()
        optimizer.step()

    step.run(steps=2)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        step.run(steps=10**7)
    n = int(count)
    assert weight.unique().tolist() == [-n * (n + 1) / 2]
    assert weight.grad.unique().tolist() == [n]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_while_a_run_catches_up_on_its_log_loses_no_entry_unless_repeated(presses):
    count, log, seen = torch.zeros(()), [], 0

    @hotloop.fuse
    def fused():
        log.append(count.add_(1).item())

    fused.run(steps=5)

    def press(frame, event, argument):
        nonlocal seen
        if len(log) >= 20 and seen < presses:
            seen += 1
            signal.raise_signal(signal.SIGINT)

    sys.settrace(press)
    try:
        with pytest.raises(KeyboardInterrupt):
            fused.run(steps=100)
    finally:
        sys.settrace(None)
    assert count == 105
    assert log == list(range(1, 106 if presses == 1 else len(log) + 1))
    assert (len(log) < 105) == (presses == 2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_threads_take_turns():
    total = torch.zeros(3)
    fused = hotloop.fuse(lambda x: total.add_(x)[0].item())
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(fused, [torch.ones(3)] * 100))
    assert sorted(seen) == list(range(1, 101))


def test_threads_record_and_train_their_own_models():
    def train(twins):
        twins.exercise(X, Y)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, [Twins(plain) for _ in range(3)]))


def drawing_in_another_thread(numbers):
    thread = threading.Thread(target=lambda: numbers.append(int(torch.randint(2**62, ()))))
    thread.start()
    thread.join()


@pytest.mark.parametrize("draws", [False, True])
def test_a_recording_does_not_rewind_another_threads_draws(draws, monkeypatch):
    numbers, lower = [], dispatch_mode.lower

    def lower_while_another_draws(*args):
        drawing_in_another_thread(numbers)
        return lower(*args)

    monkeypatch.setattr(dispatch_mode, "lower", lower_while_another_draws)
    for _ in range(2):
        hotloop.fuse(lambda x: x + (torch.randn(4) if draws else 1))(X[0])
        drawing_in_another_thread(numbers)
    assert len(set(numbers)) == len(numbers) >= 4


def test_a_failed_step_does_not_rewind_another_threads_draws(monkeypatch):
    numbers, run = [], NativeRunner.run

    def run_while_another_draws(*args):
        drawing_in_another_thread(numbers)
        return run(*args)

    fused = hotloop.fuse(lambda i: torch.rand(3)[i], backend="native")
    fused(torch.tensor([0]))
    monkeypatch.setattr(NativeRunner, "run", run_while_another_draws)
    with pytest.raises(hotloop.InputError):
        fused(torch.tensor([3]))
    for _ in range(8):
        drawing_in_another_thread(numbers)
    assert len(set(numbers)) == 9


def process_state():
    return (
        *(sys.getprofile(), sys.gettrace(), dict(vars(builtins)), gc.isenabled()),
        *(torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        *(torch.is_grad_enabled(), torch.backends.mkldnn.enabled, signal.getsignal(signal.SIGINT)),
        *(torch.autograd._engine_run_backward, torch.randint),
        dict(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
    )


def interrupted_at(line, call):
    """Raise SIGINT before the given line that runs in `_fuse`. Return how many lines ran."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.startswith(FUSE):
            return None
        count += event == "line"
        if event == "line" and count == line:
            os.kill(os.getpid(), signal.SIGINT)
        return trace

    try:
        sys.settrace(trace)
        call()
    finally:
        sys.settrace(None)
    return count


def test_ctrl_c_anywhere_in_a_first_call_leaves_nothing_behind():
    def fresh():
        torch.manual_seed(0)
        s = plain()
        return s, functools.partial(hotloop.fuse(s.step), X[0], Y[0])

    fresh()[1]()
    s, call = fresh()
    untouched, lines, clean = state_of(s), interrupted_at(0, call), process_state()
    for line in random.Random(0).sample(range(1, lines * 9 // 10), 25):
        s, call = fresh()
        with pytest.raises(KeyboardInterrupt):
            interrupted_at(line, call)
        assert process_state() == clean, line
        assert_same(state_of(s), untouched)
        expected = s.error(X[0], Y[0]).detach()
        assert_close(call(), expected)
