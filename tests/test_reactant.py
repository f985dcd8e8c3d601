"""The Reactant back end from Python, and the modules that it is given.

The `reactant` cases run only where juliacall's environment has Reactant.jl. The `jaxlib` cases run
the same modules without it: see `support/on_jaxlib.py`.
"""

import contextlib
import os

import numpy as np
import pytest

import hotloop
from hotloop import _bridge, _host

needs_juliacall = pytest.mark.skipif(
    os.environ["HOTLOOP_HOST"] != "juliacall", reason="runs under the juliacall host"
)


def has_reactant():
    if _host.start().name != "juliacall":
        return False
    from juliacall import Main

    return Main.seval('Base.find_package("Reactant") !== nothing')


@contextlib.contextmanager
def redirected(load):
    """Have `load` answer every compile request, and check that there was one."""
    library, requests = _bridge._library(), []
    real = library.request

    def request(action, fields):
        if action != "compile":
            return real(action, fields)
        requests.append(fields)
        return load(fields)

    _bridge.compile_program.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "request", request)
        try:
            yield {}
        finally:
            _bridge.compile_program.cache_clear()
    assert requests


@pytest.fixture(params=[pytest.param("jaxlib", marks=needs_juliacall), "reactant"])
def on_device(request):
    """A context in which a model, given the keywords that it yields, runs on the device."""
    if request.param == "jaxlib":
        from support import on_jaxlib

        return redirected(on_jaxlib.load)
    if not has_reactant() and os.environ.get("HOTLOOP_TEST_EXTENSIONS") != "required":
        pytest.skip("Reactant.jl is not installed")
    device = os.environ.get("HOTLOOP_TEST_DEVICE", "cpu")
    return contextlib.nullcontext({"backend": "reactant", "device": device})


@pytest.mark.parametrize("policy_delay", [1, 2])
def test_sac_trains_as_on_the_native_engine(on_device, policy_delay):
    def train(**options):
        rng = np.random.default_rng(0)
        sizes = {"hidden": (5,), "batch_size": 6, "buffer_size": 20, "policy_delay": policy_delay}
        agent = hotloop.SAC(3, 2, **sizes, dtype="float64", seed=1, **options)
        obs, next_obs = rng.normal(size=(2, 20, 3))
        agent.add(obs, rng.uniform(-1, 1, (20, 2)), obs[:, 0], next_obs, obs[:, 1] > 1)
        return {**agent.update(9), **agent.state_dict()}

    expected = train()
    with on_device as options:
        actual = train(**options)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-8, atol=1e-12, err_msg=name)


def test_an_embedding_that_diverges_keeps_the_steps_before(on_device):
    def train(**options):
        rng = np.random.default_rng(0)
        model = hotloop.Embedding(7, 3, lr=0.5, seed=0, **options)
        ids, labels = rng.integers(6, size=(2, 9, 5)), rng.integers(2, size=(9, 5))
        model.center[6], ids[0, 6, 0] = np.inf, 6
        with pytest.raises(hotloop.DivergenceError) as failure:
            model.train(*ids, labels)
        return str(failure.value), model.center, model.context

    message, *expected = train()
    with on_device as options:
        found, *actual = train(**options)
    assert found == message
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@needs_juliacall
def test_a_loop_with_every_kind_of_port_gives_the_results_worked_on_paper():
    from support import on_jaxlib

    passes = on_jaxlib.julia().passes_of_device_loop(on_jaxlib.compile_module, on_jaxlib.CAPACITY)
    assert passes == 10


@needs_juliacall
def test_a_fault_of_the_device_is_reported_and_changes_no_state():
    from support import on_jaxlib

    texts = []

    def faulty(text):
        texts.append(text)
        return lambda arguments: 1 / 0

    with redirected(lambda fields: on_jaxlib.load(fields, faulty)):
        model = hotloop.Embedding(7, 3, seed=0)
        before = model.center.copy()
        with pytest.raises(hotloop.HotloopError, match=r"(?s)failed to run.*ZeroDivisionError"):
            model.train([[0]], [[1]], [[1]])
    np.testing.assert_array_equal(model.center, before)
    assert "enzyme.autodiff" in texts[0]


@needs_juliacall
def test_a_failed_check_runs_no_step_twice():
    from support import on_jaxlib

    counts = []

    def counting(text):
        run = on_jaxlib.compile_module(text)

        def counted(arguments):
            counts.append(np.frombuffer(arguments[-1], np.int32).item())
            return run(arguments)

        return counted

    ids = np.zeros((9, 1), np.int64)
    ids[6] = 6
    with redirected(lambda fields: on_jaxlib.load(fields, counting)):
        model = hotloop.Embedding(7, 3, seed=0)
        model.center[6] = np.inf
        with pytest.raises(hotloop.DivergenceError):
            model.train(ids, ids, np.ones((9, 1)))
    assert counts == [on_jaxlib.CAPACITY] * 2


@needs_juliacall
def test_a_delayed_actors_gradient_is_derived_inside_a_branch():
    from support import on_jaxlib

    texts = []
    with redirected(lambda fields: on_jaxlib.load(fields, texts.append)):
        agent = hotloop.SAC(3, 2, hidden=(5,), batch_size=6, buffer_size=20, policy_delay=2)
        _bridge.compile_program("sac_update", **agent._learner.recipe(20))
    branch = texts[-1].partition('"stablehlo.if"')[2].partition("}, {")[0]
    assert "enzyme.autodiff" in branch


def test_a_missing_reactant_is_explained():
    if has_reactant():
        pytest.skip("Reactant.jl is installed")
    lacking = "Reactant.jl, which is not" if _host.start().name == "juliacall" else "juliacall"
    with pytest.raises(hotloop.HotloopError, match=f"needs {lacking}.*PYTHON_JULIACALL_PROJECT"):
        hotloop.embedding_grad([[0.0]], [[0.0]], [0], [0], [1], backend="reactant")


@pytest.mark.host_independent
@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        ("Reactant", None, "only 'native' and 'reactant'"),
        ("native", "cuda", "takes 'cpu'"),
        ("reactant", "tpu", "takes 'cpu' or 'cuda'"),
    ],
)
def test_an_unknown_back_end_or_device_is_refused(backend, device, message):
    with pytest.raises(hotloop.InputError, match=message):
        _bridge.compile_program("embedding_grad", backend=backend, device=device)
