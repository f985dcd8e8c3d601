"""XLA with tensors on its own device: the CPU, or the GPU that `HOTLOOP_TEST_DEVICE` names.

Nothing here uses the native engine, so with exported programs it runs without Julia.
"""

import os

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import hotloop
from hotloop import _backend
from hotloop._arrays import as_array
from hotloop._xla.device import Device, open_device
from support.backends import as_on_a_gpu, marks_on
from support.interrupts import interrupt_often
from support.sac_data import ACT, BATCH, BUSY, CAPACITY, OBS, new_agent, transitions, whole_state
from support.sac_reference import Reference

pytestmark = pytest.mark.host_independent

DEVICE = _backend.select("xla", os.environ.get("HOTLOOP_TEST_DEVICE", "cpu")).device
HERE = {"backend": "xla", "device": DEVICE}
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs HOTLOOP_TEST_DEVICE=cuda")


@pytest.fixture(autouse=True)
def tensors_cross_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(open_device(DEVICE), "takes_tensors", True)


def placed(arrays):
    return {name: torch.tensor(x, device=DEVICE) for name, x in arrays.items()}


def host(tensor):
    assert str(tensor.device) == DEVICE
    return tensor.cpu().numpy()


def filled(count=50, **options):
    agent = new_agent(**HERE | options)
    agent.add(**placed(transitions(count)), env_ids=np.zeros(count, int))
    return agent


def pairs(*shape, rows=40):
    random = np.random.default_rng(0)
    i, j = random.integers(rows, size=(2, *shape))
    return {"center_ids": i, "context_ids": j, "labels": random.integers(2, size=shape) > 0}


def numpy_gradient(center, context, center_ids, context_ids, labels):
    u, v = center[center_ids].astype(float), context[context_ids].astype(float)
    logits = (u * v).sum(-1)
    slope = (1 / (1 + np.exp(-logits)) - labels)[:, None] / len(labels)
    d_center, d_context = np.zeros(center.shape), np.zeros(context.shape)
    np.add.at(d_center, center_ids, slope * v)
    np.add.at(d_context, context_ids, slope * u)
    return np.mean(np.logaddexp(0, logits) - labels * logits), d_center, d_context


@pytest.fixture
def crossings(monkeypatch):
    """The dtype and size of each array that goes between the host and the device."""
    seen, put, view, numpy = [], Device.put, Device.view, torch.Tensor.numpy

    def noted(array):
        seen.append((array.dtype, array.size))
        return array

    monkeypatch.setattr(Device, "put", lambda self, x, **how: put(self, noted(x), **how))
    monkeypatch.setattr(Device, "view", lambda *given: noted(view(*given)))
    monkeypatch.setattr(torch.Tensor, "numpy", lambda tensor: noted(numpy(tensor)))
    return seen


@pytest.mark.parametrize("tuning", ["own", pytest.param("gpu's", marks=marks_on("xla", False))])
@pytest.mark.parametrize("options", [{}, BUSY], ids=["defaults", "busy"])
def test_updates_on_a_wrapped_buffer_match_torch(options, tuning, monkeypatch):
    """The tolerance is far below TF32's error, and the reference draws the engine's numbers."""
    if tuning == "gpu's" and DEVICE == "cpu":
        as_on_a_gpu(monkeypatch)
    agent = filled(150, **options)
    reference = Reference(agent.state_dict(), OBS, ACT, (16, 9), **options)
    kept = {name: x[-CAPACITY:] for name, x in transitions(150).items()}
    expected = [reference.update(kept, BATCH) for _ in range(20)]
    for name, values in agent.update(20).items():
        assert_allclose(values, [step[name] for step in expected], rtol=1e-5, atol=1e-5)
    for key, weights in agent.state_dict().items():
        assert_allclose(weights, reference.state_dict()[key], rtol=1e-5, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_added_tensors_are_stored_as_arrays_are_and_stay_on_the_device(n_steps, crossings):
    ours, expected = new_agent(**HERE, n_steps=n_steps), new_agent(**HERE, n_steps=n_steps)
    data = transitions(90)
    batches = [{name: x[t::30] for name, x in data.items()} for t in range(30)]  # 3 environments
    for batch in batches:
        expected.add(**batch)
    crossings.clear()
    for batch in map(placed, batches):
        ours.add(**batch)
        batch["obs"].fill_(np.nan)  # as a simulator reuses its buffers
    # Ids, flags, and links, which go in pieces of 16. One batch's observations are 15 numbers.
    assert crossings and all(dtype.kind in "ib" or size == 16 for dtype, size in crossings)
    assert whole_state(ours) == whole_state(expected)
    assert (ours.__getstate__()["arrays"]["replay.rows"][:, -1] == 3).any() == (n_steps > 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("obs", np.nan), ("next_obs", 1e39), ("action", 1 + 1e-12), ("terminated", 0.5)],
)
def test_a_bad_number_in_a_tensor_is_named_and_nothing_is_stored(name, value):
    agent, data = new_agent(**HERE), transitions(5)
    data[name] = data[name].astype(float)
    data[name].flat[-1] = value
    with pytest.raises(hotloop.InputError, match=rf"^{name}\[4"):
        agent.add(**placed(data))
    assert agent.stored == 0


def test_an_update_keeps_the_state_and_the_buffer_in_place(crossings):
    agent = filled()
    agent.update(1)
    arrays = [*agent._learner.state().values(), agent._replay.rows]
    before = [x.buffer.unsafe_buffer_pointer() for x in arrays]
    crossings.clear()
    agent.add(**placed(transitions(3)))
    agent.update(300)
    assert [x.buffer.unsafe_buffer_pointer() for x in arrays] == before
    floats = {size for dtype, size in crossings if dtype.kind == "f"}
    assert floats == {1, 1024}  # settings, and metrics padded to an execution's most steps


def test_new_steps_and_settings_compile_nothing(monkeypatch):
    agent = filled()
    agent.update(1)
    monkeypatch.delattr(Device, "compile")
    agent.lr, agent.gamma = 1e-3, 0.5
    assert [len(agent.update(n)["alpha"]) for n in (0, 2, 1100)] == [0, 2, 1100]


def test_acting_on_tensors_matches_the_torch_policy_and_the_draws_for_arrays():
    agent, other = new_agent(**HERE), new_agent(**HERE)
    obs = torch.tensor(transitions(20)["obs"], dtype=torch.float32)
    expected = agent.to_torch()(obs).detach()
    with torch.inference_mode():
        assert_allclose(host(agent.act(obs.to(DEVICE), True)), expected, atol=1e-6)
    assert_array_equal(host(agent.act(obs[3].to(DEVICE))), other.act(obs[3].numpy()))
    with pytest.raises(hotloop.InputError, match=r"obs\[0\] is nan"):
        agent.act(torch.full((OBS,), np.nan, device=DEVICE))


def test_a_step_that_diverges_stores_nothing():
    agent, expected = filled(), filled()
    for each in agent, expected:
        each.add(np.zeros(OBS), np.zeros(ACT), 1e30, np.zeros(OBS), False)
    with pytest.raises(hotloop.DivergenceError, match="the critic loss is not finite"):
        agent.update(1000)
    assert agent.updates > 0
    expected.update(agent.updates)
    assert whole_state(agent) == whole_state(expected)


def test_interrupts_at_any_moment_leave_whole_steps():
    agent, expected = filled(), filled()
    agent.update(1)
    interrupt_often(lambda: agent.update(2), 5e-3)
    expected.update(agent.updates)
    assert whole_state(agent) == whole_state(expected)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("count", [20, 32])
def test_the_embedding_gradient_of_tensors_matches_its_closed_form(sparse, count, crossings):
    random = np.random.default_rng(1)
    tables = {"center": random.standard_normal((11, 5), np.float32)}
    tables["context"] = random.standard_normal((5, 7), np.float32).T
    given = tables | pairs(count, rows=7)
    loss, *grads = hotloop.embedding_grad(**placed(given), sparse=sparse, **HERE)
    assert all(size <= 2 for _, size in crossings)
    expected_loss, *expected = numpy_gradient(**given)
    assert_allclose(host(loss), expected_loss, rtol=1e-6)
    for found, wanted in zip(grads, expected, strict=True):
        if sparse:
            assert_array_equal(host(found[0]), np.flatnonzero(wanted.any(axis=1)))
            found, wanted = found[1], wanted[host(found[0])]
        assert_allclose(host(found), wanted, atol=1e-6)


def test_embedding_sgd_on_tensors_matches_its_closed_form_in_place():
    model, data = hotloop.Embedding(40, 8, lr=0.05, **HERE), pairs(20, 19)
    tables, expected = [model.center.astype(float), model.context.astype(float)], []
    for step in zip(*data.values(), strict=True):
        loss, *grads = numpy_gradient(*tables, *step)
        tables = [table - 0.05 * 19 * grad for table, grad in zip(tables, grads, strict=True)]
        expected.append(loss)
    before = model._state["center"].buffer.unsafe_buffer_pointer()
    assert_allclose(host(model.train(**placed(data))), expected, rtol=1e-5)
    assert_allclose([model.center, model.context], tables, atol=1e-6)
    assert model._state["center"].buffer.unsafe_buffer_pointer() == before
    data["context_ids"][19, 3] = 40
    with pytest.raises(hotloop.InputError, match=r"context_ids\[19, 3\] is 40"):
        model.train(**placed(data))
    assert model.steps == 20


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_loop_has_no_copy_of_a_table(optimizer):
    sizes = {"centers": 50_000, "contexts": 50_000, "dim": 16, "size": 32}
    program = _backend.select(**HERE).compile(
        "embedding_train", None, optimizer=optimizer, dtype="float32", **sizes
    )
    loaded = program.compiled.executable("loop").loaded
    assert loaded.get_compiled_memory_stats().temp_size_in_bytes < 50_000 * 16
    lines = loaded.hlo_modules()[0].to_string().splitlines()
    assert not [line for line in lines if " copy(" in line and "[50000,16]" in line]


def test_guest_tensors_are_copied_in_and_back():
    """As `fuse` binds them: state in the caller's tensors, with any strides."""
    model, data = hotloop.Embedding(40, 8, lr=0.05, **HERE), pairs(3, 32)
    sizes = {"centers": 40, "contexts": 40, "dim": 8, "size": 32}
    program = _backend.select(**HERE).compile(
        "embedding_train", None, optimizer="sgd", dtype="float32", **sizes
    )
    data["labels"] = data["labels"].astype(np.float32)
    center = torch.tensor(model.center.T.copy(), device=DEVICE).T
    context = torch.nn.Parameter(torch.tensor(model.context, device=DEVICE))
    steps, losses = torch.zeros(2, dtype=torch.int64), torch.empty(3, device=DEVICE)
    ports = {"state.tables.center": center, "state.tables.context": context, "output.loss": losses}
    ports |= {"state.optimisers.center.steps": steps[0], "state.optimisers.context.steps": steps[1]}
    ports |= {"hyper.lr": np.array(0.05), "hyper.count": np.array(32)}
    assert program.bind(ports | {f"data.{k}": x for k, x in placed(data).items()}).run(3) is None
    assert_allclose(host(losses), model.train(**data), rtol=1e-6)
    assert_allclose(
        [host(center), host(context.detach())], [model.center, model.context], atol=1e-7
    )
    assert steps.tolist() == [3, 3]


def test_a_checkpoint_moves_to_the_cpu_and_back(tmp_path):
    agent = filled()
    agent.update(3)
    agent.save(tmp_path / "there")
    hotloop.SAC.load(tmp_path / "there", backend="native").save(tmp_path / "back")
    assert whole_state(hotloop.SAC.load(tmp_path / "back", **HERE)) == whole_state(agent)


@needs_gpu
def test_auto_follows_cuda_tensors_and_native_refuses_them():
    agent, data = new_agent(), placed(transitions(5))
    agent.add(**transitions(7))
    agent.add(**data)
    assert (agent.backend, agent.device, agent.stored) == ("xla", DEVICE, 12)
    model = hotloop.Embedding(40, 8)
    assert host(model.train(**placed(pairs(2, 19)))).shape == (2,)
    assert (model.backend, model.device) == ("xla", DEVICE)
    with pytest.raises(hotloop.InputError, match="obs is on cuda"):
        new_agent(backend="native").add(**data)


@needs_gpu
def test_writes_queued_on_a_busy_stream_are_waited_for():
    table, ids = torch.zeros((11, 5), device=DEVICE), np.arange(32) % 7
    context = torch.ones((7, 5), device=DEVICE)
    hotloop.embedding_grad(table, context, ids, ids, np.ones(32))
    torch.cuda.synchronize(DEVICE)
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        torch.cuda._sleep(10**9)
        table.fill_(0.2)
        loss, _, _ = hotloop.embedding_grad(table, context, ids, ids, np.ones(32))
        assert as_array("loss", loss) == pytest.approx(np.log1p(np.exp(-1)), rel=1e-5)


@needs_gpu
def test_the_gpus_memory_is_not_preallocated():
    filled().update(1)
    statistics = _backend.select(**HERE).xla_device.handle.memory_stats()
    assert statistics["pool_bytes"] < statistics["bytes_limit"] / 4
