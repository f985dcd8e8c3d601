"""Choosing the XLA back end, moving between back ends, and exported programs."""

import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import hotloop
from hotloop import _backend, _bridge
from hotloop._xla import clients, compiled, device, modules
from support import processes
from support.owners import stored_owner
from support.sac_data import ACT, BATCH, CAPACITY, OBS, filled_agent, new_agent, transitions
from support.server import SERVE, serving

pytestmark = pytest.mark.host_independent

NO_GPU = "cuda:999"
PAIRS = [np.arange(96).reshape(3, 32) % n for n in (40, 7, 2)]


def test_the_back_ends_draw_the_same_numbers_and_share_checkpoints(tmp_path):
    native, moving = filled_agent(), filled_agent()
    for backend in "xla", "native":
        moving.save(tmp_path / "agent")
        moving = hotloop.SAC.load(tmp_path / "agent", backend=backend)
        assert (moving.backend, moving.device) == (backend, "cpu")
        assert_allclose(moving.act(np.ones(OBS)), native.act(np.ones(OBS)), atol=1e-5)
        assert_allclose(moving.update(5)["critic_loss"], native.update(5)["critic_loss"], rtol=1e-5)


def test_an_embedding_moves_between_back_ends_and_a_pickle_keeps_its_own(tmp_path):
    native = hotloop.Embedding(40, 8, "adam")
    native.train(*PAIRS)
    native.save(tmp_path / "model")
    model = pickle.loads(pickle.dumps(hotloop.Embedding.load(tmp_path / "model", backend="xla")))
    assert model.backend == "xla"
    assert_allclose(model.train(*PAIRS), native.train(*PAIRS), rtol=1e-6)
    with pytest.raises(ValueError, match="read-only"):
        model.center[0] = 0


def test_models_move_with_all_their_state_when_tensors_call_for_it(monkeypatch):
    agent, model = filled_agent(), hotloop.Embedding(40, 8)
    expected = filled_agent().update(2)["critic_loss"], hotloop.Embedding(40, 8).train(*PAIRS)
    # There is no GPU to follow, so XLA on the CPU stands for one.
    monkeypatch.setattr(agent._learner.backend, "following", lambda **_: _backend.select("xla"))
    monkeypatch.setattr(model._backend, "following", lambda **_: _backend.select("xla"))
    agent.act([0] * OBS)
    assert_allclose(agent.update(2)["critic_loss"], expected[0], rtol=1e-5)
    assert_allclose(model.train(*PAIRS), expected[1], rtol=1e-6)
    assert agent.backend == model.backend == "xla"


def test_the_device_is_fixed_but_a_subclass_may_use_its_name():
    with pytest.raises(hotloop.InputError, match="device is fixed"):
        new_agent().device = "cuda"
    own = type("Own", (hotloop.Embedding,), {})(4, 2)
    own.device = "mine"
    assert (own.device, own.backend) == ("mine", "native")


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_gpu_that_is_not_there_is_an_error(backend):
    where = {"backend": backend, "device": NO_GPU}
    for make in (
        lambda: new_agent(**where),
        lambda: hotloop.Embedding(4, 2, **where),
        lambda: hotloop.embedding_grad([[0.0]], [[0.0]], [0], [0], [1], **where),
    ):
        with pytest.raises(hotloop.SetupError, match=f"device is '{NO_GPU}', but XLA can't use"):
            make()


def test_xla_accepts_the_options_that_a_gpu_gets(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    assert clients.cuda_options(3).items() >= {"preallocate": False, "visible_devices": [3]}.items()
    options, cpu = clients.compile_options(0, cuda=True, recorded=True), device.open_device("cpu")
    assert "WHILE" in dict(options.env_option_overrides)["xla_gpu_enable_command_buffer"]
    cpu._client.compile_and_load(modules.zeros(compiled.STATUS), [cpu.handle], options)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert "xla_gpu_enable_command_buffer" not in dict(clients.recording_options())


@pytest.mark.parametrize(("tf32", "precision"), [(False, "HIGHEST"), (True, "HIGH")])
def test_products_are_full_precision_unless_tf32_is_asked_for(tf32, precision):
    agent = new_agent(backend="xla", tf32=tf32)
    text = agent._policy._bound_for(1, True).call.program.compiled.source.forms["once"]
    assert text.count("dot_general") == text.count(f"precision = [{precision}, {precision}]") == 3


def test_a_delayed_actor_is_a_branch_of_one_loop():
    recipe = new_agent(policy_delay=3)._learner.recipe(CAPACITY)
    text = compiled.source_of(_bridge.compile_program("sac_update", None, **recipe)).forms["loop"]
    assert text.count("stablehlo.if") == 1


def test_jax_keeps_its_settings_and_a_forked_child_gets_an_error():
    processes.python(
        """
        table = np.full((5, 2), 1 + 2.0**-40)
        def loss():
            return hotloop.embedding_grad(table, table, [0], [0], [0], backend="xla")[0]
        assert abs(loss() - np.logaddexp(0, 2 * table[0, 0] ** 2)) < 1e-14
        if os.fork() == 0:
            signal.alarm(20)
            try:
                loss()
            except hotloop.HotloopError as error:
                os._exit("forked" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
        import jax.numpy as jnp
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
        assert loss().dtype == np.float64 and jnp.asarray(table).dtype == np.float32
        """,
        JAX_PLATFORMS="cpu",
    )


def test_the_service_runs_on_xla_and_its_state_opens_on_the_native_engine(tmp_path):
    local, tables = new_agent(n_steps=2), hotloop.Embedding(40, 8)
    sac = {"kind": "sac", "obs_dim": OBS, "action_dim": ACT, "hidden": [16, 9], "n_steps": 2}
    sac |= {"batch_size": BATCH, "buffer_size": CAPACITY}
    names = ("center_ids", "context_ids", "labels")
    pairs = {name: x.tolist() for name, x in zip(names, PAIRS, strict=True)}
    with serving("--state-dir", tmp_path, HOTLOOP_BACKEND="xla", HOTLOOP_DEVICE="cpu") as (
        _,
        client,
    ):

        def post(path, body):
            return client.post(f"/v1/models/{path}", json=body).raise_for_status().json()

        info = client.get("/v1/info").json()
        assert (info["backend"], info["device"]) == ("xla", "cpu")
        options = client.put("/v1/models/a", json=sac).json()["options"]
        assert client.put("/v1/models/a", json=options | {"kind": "sac"}).status_code == 200
        client.put("/v1/models/t", json={"kind": "embedding", "vocab": 40, "dim": 8})
        for step in zip(*transitions(4).values(), strict=True):
            local.add(*step)
            post(
                "a/transitions", {k: x.tolist() for k, x in zip(transitions(1), step, strict=True)}
            )
        found = post("a/act", {"obs": [1] * OBS})["action"]
        assert_allclose(found, local.act(np.ones(OBS)), atol=1e-6)
        assert_allclose(post("t/train", pairs)["loss"], tables.train(*PAIRS), rtol=1e-6)
        expected = hotloop.embedding_grad(tables.center, tables.context, *(x[0] for x in PAIRS))
        found = post("t/grad", {name: x[0] for name, x in pairs.items()})["d_center"]
        assert_allclose(found, expected[1], atol=1e-7)

    for name in "at":
        owner = stored_owner(tmp_path / "models" / name, _backend.Placement("xla"))
        assert (owner._model._agent if name == "a" else owner._model._model).backend == "xla"
        owner.close()
    agent = stored_owner(tmp_path / "models/a")._model._agent
    model = stored_owner(tmp_path / "models/t")._model._model
    assert agent.backend == model.backend == "native"
    assert_array_equal(agent.update(3)["critic_loss"], local.update(3)["critic_loss"])
    assert_allclose(model.center, tables.center, atol=1e-7)


def test_a_server_without_its_gpu_does_not_start():
    stderr = processes.run(*SERVE, "--device", NO_GPU, status=1).stderr
    assert "XLA can't use that GPU" in stderr and "Serving" not in stderr


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The training of `hotloop.Embedding(40, 8)`."""
    path = tmp_path_factory.mktemp("exported") / "train.zip"
    hotloop.Embedding(40, 8).export(path, batch=32)
    return path


INPUTS = dict(zip(("data.center_ids", "data.context_ids", "data.labels"), PAIRS, strict=True))


def test_exported_training_goes_on_as_the_model_would(exported):
    model, program = hotloop.Embedding(40, 8), hotloop.Exported(exported)
    assert_allclose(program.run(INPUTS)["output.loss"], model.train(*PAIRS), rtol=1e-6)
    program["hyper.lr"] = model.lr = 0.5
    assert_allclose(program.run(INPUTS)["output.loss"], model.train(*PAIRS), rtol=1e-6)
    assert_allclose(program["state.tables.center"], model.center, atol=1e-6)


def test_an_exported_program_lists_its_values_and_refuses_a_pickle(exported):
    program = hotloop.Exported(exported)
    assert "hyper.lr" in program
    assert "data.labels" not in program
    assert {name: program[name] for name in program}["state.tables.center"].shape == (40, 8)
    with pytest.raises(hotloop.InputTypeError, match="Open its file again"):
        pickle.dumps(program)


def test_an_exported_update_has_the_agents_buffer(tmp_path):
    agent = filled_agent(100)
    agent.update(2)
    agent.export(tmp_path / "update.zip", "update")
    found = hotloop.Exported(tmp_path / "update.zip").run(steps=4)["output.critic_loss"]
    assert_allclose(found, agent.update(4)["critic_loss"], rtol=1e-5)


def test_an_exported_policy_needs_only_numpy_and_jaxlib(tmp_path):
    agent, obs = new_agent(activation="gelu"), transitions(3)["obs"]
    agent.export(tmp_path / "act.zip", batch=3)
    code = f"""
import sys
class Bare:
    def find_spec(name, path=None, target=None):
        allowed = {{"hotloop", "numpy", "jaxlib", "ml_dtypes", *sys.stdlib_module_names}}
        if name.partition(".")[0] not in allowed and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Bare)
import hotloop
print(hotloop.Exported("act.zip").run({{"hyper.obs": {obs.tolist()}}})["output.action"].tolist())
"""
    printed = processes.run(sys.executable, "-c", code, cwd=tmp_path, HOTLOOP_JULIA="/none").stdout
    assert_allclose(json.loads(printed), agent.act(obs, deterministic=True), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data.labels": PAIRS[2][:2]}, hotloop.InputError, r"data.labels has shape \(2, 32\)"),
        ({"data.center_ids": PAIRS[0] + 0.5}, hotloop.InputError, "which int64 can't hold"),
        ({"hyper.lr": np.nan}, hotloop.InputError, "hyper.lr is nan"),
        ({"output.loss": [0]}, hotloop.InputError, "not a data or hyper port"),
        ({"data.center_ids": PAIRS[0] + 40}, hotloop.DivergenceError, "step 0 .* of length 40"),
    ],
)
def test_bad_input_to_an_exported_program_changes_nothing(exported, change, error, message):
    program = hotloop.Exported(exported)
    with pytest.raises(error, match=message):
        program.run(INPUTS | change)
    assert_array_equal(program["state.tables.context"], hotloop.Embedding(40, 8).context)


def test_cut_foreign_and_newer_files_are_refused(exported, tmp_path):
    (tmp_path / "cut").write_bytes(exported.read_bytes()[:-40])
    hotloop.Embedding(4, 2).save(tmp_path / "checkpoint")
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("program.json", json.dumps({"format": "hotloop program", "version": 2}))
    cases = {"cut": "cut short", "checkpoint": "not an exported", "newer": "Upgrade", "no": "read"}
    for name, message in cases.items():
        with pytest.raises(hotloop.CheckpointError, match=message):
            hotloop.Exported(tmp_path / name)


def test_models_run_from_recorded_programs_without_julia(tmp_path, monkeypatch):
    expected = hotloop.Embedding(40, 8).train(*PAIRS)
    monkeypatch.setenv("HOTLOOP_PROGRAMS", str(tmp_path / "programs"))
    with pytest.raises(hotloop.SetupError, match="lacks this release's embedding_train"):
        hotloop.Embedding(40, 8, backend="xla").train(*PAIRS)
    with monkeypatch.context() as recording:
        recording.setenv("HOTLOOP_RECORD_PROGRAMS", "1")
        hotloop.Embedding(40, 8, backend="xla").train(*PAIRS)
    monkeypatch.setenv("HOTLOOP_PROGRAMS", str((tmp_path / "programs").rename(tmp_path / "moved")))
    monkeypatch.delattr(_bridge, "compile_program")
    assert_allclose(hotloop.Embedding(40, 8, backend="xla").train(*PAIRS), expected, rtol=1e-6)


@pytest.mark.parametrize("width", [32, 33, 50])
def test_a_wide_layers_gradient_is_torchs(width):
    torch.manual_seed(width)
    layer, x = torch.nn.Linear(7, width), torch.randn(19, 7)
    expected = torch.autograd.grad(layer(x).square().sum(), layer.weight)[0]

    @hotloop.fuse(backend="xla")
    def gradient(x):
        return torch.autograd.grad(layer(x).square().sum(), layer.weight)[0]

    torch.testing.assert_close(gradient(x), expected)


@pytest.mark.parametrize(
    ("width", "cpu", "copied"),
    [(32, True, True), (32, False, False), (33, True, False), (30, True, False)],
)
def test_only_the_cpu_copies_a_wide_transposed_factor(width, cpu, copied):
    recipe = new_agent(hidden=(width, width), n_critics=1)._learner.recipe(CAPACITY)
    program = _bridge.compile_program("sac_update", None, **recipe)
    assert ("dims = [1, 2, 0]" in compiled.source_of(program, cpu=cpu).forms["loop"]) == copied


def test_the_loop_updates_a_table_in_place():
    options = {"dtype": "float32", "dim": 8, "size": 32, "optimizer": "adam"}
    program = _bridge.compile_program("embedding_train", centers=50_000, contexts=50_000, **options)
    loop = compiled.compiled_for(program, device.open_device("cpu"), False).executable("loop")
    memory, table = loop.loaded.get_compiled_memory_stats(), 50_000 * 8 * 4
    # Each of two tables has two moments. A copy of any would need a temporary of its size.
    assert memory.alias_size_in_bytes >= 6 * table > 6 * memory.temp_size_in_bytes
