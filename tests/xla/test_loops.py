"""Loops as command buffers. The CPU stands for a GPU on which they fail, or are slow."""

import numpy as np
import pytest

import hotloop
from hotloop._xla import loops
from hotloop._xla.device import Device, Type, cell_of, open_device

pytestmark = pytest.mark.host_independent

VECTOR = Type((4,), np.dtype(np.float32))
DOUBLING = """
func.func @main(%x: tensor<4xf32> {tf.aliasing_output = 0 : i32}) -> (tensor<4xf32>) {
  %y = stablehlo.add %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


@pytest.fixture
def doubling(monkeypatch):
    """Returns a loop and its state, given how its command buffer fails, if it does."""
    device, compile_module = open_device("cpu"), Device.compile
    monkeypatch.setattr(device, "records_loops", True)

    def make(fault=None):
        def faulty(self, module, results, *, recorded=False):
            if recorded and fault == "compiling":
                raise hotloop.HotloopError("no conditional nodes")
            made = compile_module(self, module, results)
            made.was_recorded, run, runs = recorded, made.run, []

            def run_and_fail(*cells):
                runs.append(run(*cells))  # which uses up what is donated
                if len(runs) == 2:
                    raise hotloop.HotloopError("no conditional nodes")

            made.run = run_and_fail if recorded and fault == "running" else run
            return made

        monkeypatch.setattr(Device, "compile", faulty)
        state = cell_of(device.put(np.ones(4, np.float32)))
        return loops.compile_loop(device, DOUBLING, [VECTOR]), state

    return make


def value(state):
    return open_device("cpu").peek(state.buffer, VECTOR)[0]


@pytest.mark.parametrize("fault", ["compiling", "running"])
def test_a_loop_whose_command_buffer_fails_falls_back_with_its_state_whole(doubling, fault):
    with pytest.warns(RuntimeWarning, match="can't run as a CUDA graph.* no conditional nodes"):
        loop, state = doubling(fault)
        loop.run([state], [state])
    for _ in range(20):
        loop.note_time(1, 1e3)
        loop.run([state], [state])
    assert (value(state), loop.recorded) == (2**21, False)


@pytest.mark.parametrize("faster", [True, False])
@pytest.mark.parametrize("steps", [lambda i: 8, lambda i: i + 1], ids=["equal", "varying"])
def test_a_loop_that_runs_for_long_keeps_the_faster_way(doubling, faster, steps):
    (loop, state), ways = doubling(), []
    for i in range(250):
        if i < 100:
            loop.run([state], [state])
        ways.append(loop.recorded)
        loop.note_time(steps(i), steps(i) * (10 if loop.recorded == faster else 20))
    assert value(state) == 2**100
    assert set(ways[:10]) == {True, False} and set(ways[-20:]) == {faster}


def test_a_loop_that_runs_briefly_is_compiled_once(doubling, monkeypatch):
    loop, state = doubling()
    loop.run([state], [state])
    monkeypatch.delattr(Device, "compile")
    for _ in range(20):
        loop.note_time(1, 1e-6)
    assert loop.recorded


def test_the_setting_fixes_the_choice(doubling, monkeypatch):
    for setting in ("on", "off"):
        monkeypatch.setenv(loops.SETTING, setting)
        assert doubling()[0].was_recorded == (setting == "on")
    monkeypatch.setenv(loops.SETTING, "yes")
    with pytest.raises(hotloop.InputError, match="HOTLOOP_LOOP_GRAPHS is 'yes'"):
        doubling()


def test_a_models_loop_is_rehearsed_without_taking_a_step(monkeypatch):
    pairs = [np.arange(96).reshape(3, 32) % n for n in (40, 7, 2)]
    monkeypatch.setattr(open_device("cpu"), "records_loops", True)
    monkeypatch.setenv(loops.SETTING, "auto")
    ours, native = hotloop.Embedding(40, 3, backend="xla"), hotloop.Embedding(40, 3)
    np.testing.assert_allclose(ours.train(*pairs), native.train(*pairs), rtol=1e-6)
    np.testing.assert_allclose(ours.center, native.center, atol=1e-7)
