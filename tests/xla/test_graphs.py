"""XLA against the native engine, on random loops and on every elementwise operation."""

import os

import numpy as np
import pytest
import torch

from hotloop import _backend, _bridge, _toolchain
from hotloop._toml import tomllib
from hotloop._xla.device import open_device
from support import processes

pytestmark = pytest.mark.host_independent

SEEDS = 20 * int(os.environ.get("HOTLOOP_TEST_EFFORT", "1"))


class Printed:
    """What XLA takes from a `_bridge.NativeProgram`, for one that another process made."""

    def __init__(self, case):
        self.checks, self._reply = case["checks"], case["stablehlo"]
        self.ports = {
            port["name"]: _bridge.Port(port["role"], np.dtype(port["dtype"]), tuple(port["shape"]))
            for port in case["ports"]
        }

    def stablehlo(self, *, tf32, cpu):
        return _bridge.LoopModules.from_reply(self._reply)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    _toolchain.find_enzyme()
    julia, package = _toolchain.find_julia(), _toolchain.julia_package()
    depots = os.pathsep.join(_toolchain.depot_path(_toolchain.precompile(julia), julia))
    file = tmp_path_factory.mktemp("xla") / "cases.toml"
    options = ["--startup-file=no", "-O0", f"--project={package}"]
    script = package / "test" / "xla_cases.jl"
    processes.run(julia.executable, *options, script, file, SEEDS, JULIA_DEPOT_PATH=depots)
    return {case["name"]: case for case in tomllib.loads(file.read_text())["cases"]}


def array_of(case, port, when):
    shape = [case["steps"]] * (port["role"] in ("data", "output")) + port["shape"]
    if when not in port:
        return np.zeros(shape, port["dtype"])
    return np.frombuffer(bytes.fromhex(port[when]), port["dtype"]).reshape(shape).copy()


def assert_agrees(case, wrap=np.asarray, rtol=0.0):
    arrays = {port["name"]: wrap(array_of(case, port, "before")) for port in case["ports"]}
    call = _backend.select("xla").load(Printed(case)).bind(arrays)
    failure = call.run(case["steps"])
    assert list(failure or ()) == case["failure"]
    assert call.done == (failure.step if failure else case["steps"])
    for port in case["ports"]:
        if "after" in port:
            found, expected = np.asarray(arrays[port["name"]]), array_of(case, port, "after")
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found, expected, rtol=rtol, err_msg=port["name"])
            else:
                np.testing.assert_array_equal(found, expected, err_msg=port["name"])


def strided_tensor(array):
    """Not contiguous, and not aligned."""
    return torch.from_numpy(np.stack([array, array], -1))[..., 1]


@pytest.mark.parametrize("seed", range(1, SEEDS + 1))
def test_a_random_loop_gives_the_same_numbers(cases, seed, monkeypatch):
    monkeypatch.setattr(open_device("cpu"), "takes_tensors", seed // 9 % 2 == 0)
    assert_agrees(
        cases[f"random {seed}"], [np.asarray, torch.tensor, strided_tensor][seed // 3 % 3]
    )


def test_the_random_loops_fail_branch_and_scatter(cases):
    assert sum(case["failure"][0] > 0 for case in cases.values() if case["failure"]) >= 4
    for operation in ("stablehlo.if", "stablehlo.scatter", "stablehlo.dot_general"):
        assert any(operation in case["stablehlo"]["step"] for case in cases.values()), operation


@pytest.mark.parametrize("name", ["Bool", "Int32", "Int64", "Float32", "Float64"])
def test_every_operation_agrees_on_awkward_values(cases, name):
    assert_agrees(cases[f"operations {name}"], rtol=1e-6 if name == "Float32" else 1e-14)


@pytest.mark.parametrize("name", ["Bool", "Int32", "Int64", "Float32", "Float64"])
def test_every_example_in_the_table_of_operations_agrees(cases, name):
    assert_agrees(cases[f"table {name}"], rtol=1e-5 if name == "Float32" else 1e-13)


def test_a_counted_loop_and_its_gradient_agree(cases):
    assert_agrees(cases["recurrent"], rtol=1e-10)


def test_repeated_ids_are_found_by_comparing_and_by_sorting(cases):
    assert_agrees(cases["repeated ids"])
