"""Other libraries' own update methods, each ready to be called, with data already collected.

`hidden` is the width of each of the networks' layers, or `None` for the library's default.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from torch import nn


@dataclasses.dataclass
class Case:
    update: Callable[..., object]
    modules: list[Any]  # each has a `state_dict`
    logged: Callable[[], object]  # its counters and logged values
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = dataclasses.field(default_factory=dict)
    # Runs the library's whole training script with a wrapper around the update, if it has one.
    script: Callable[[Callable[[Any], Any]], object] | None = None


def stable_baselines(
    name: str, hidden: int | None, policy: dict[str, Any] | None = None, **options: Any
) -> Case:
    import sb3_contrib
    import stable_baselines3
    from stable_baselines3.common.logger import Logger

    kind = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    task = "CartPole-v1" if name in ("DQN", "A2C") else "Pendulum-v1"
    policy = (policy or {}) | ({} if hidden is None else {"net_arch": [hidden, hidden]})
    model = kind("MlpPolicy", task, policy_kwargs=policy, seed=0, device="cpu", **options)
    model.set_logger(Logger(None, []))
    is_on_policy = name in ("PPO", "A2C")
    model.train = lambda *args, **kwargs: None  # collect only
    model.learn(model.n_steps if is_on_policy else 500)
    del model.train
    model._current_progress_remaining = 0.5

    def logged() -> object:
        values = model.logger.name_to_value.items()
        return model._n_updates, {key: float(x) for key, x in values if key.startswith("train/")}

    def script(wrap: Callable[[Any], Any]) -> None:
        model.train = wrap(model.train)
        model.learn(10_000 if is_on_policy or name == "DQN" else 1000)

    args = () if is_on_policy else (1, model.batch_size)
    return Case(model.train, [model.policy], logged, args, script=script)


def rsl_rl_ppo(hidden: int | None) -> Case:
    from rsl_rl.algorithms import PPO
    from rsl_rl.models import MLPModel
    from rsl_rl.storage import RolloutStorage
    from tensordict import TensorDict

    def observe() -> Any:
        return TensorDict({"policy": torch.randn(16, 12)}, batch_size=[16])

    groups = {"actor": ["policy"], "critic": ["policy"]}
    sizes = {} if hidden is None else {"hidden_dims": [hidden, hidden]}
    noise = {"class_name": "GaussianDistribution"}
    actor = MLPModel(observe(), groups, "actor", 4, distribution_cfg=noise, **sizes)
    critic = MLPModel(observe(), groups, "critic", 1, **sizes)
    ppo = PPO(actor, critic, RolloutStorage("rl", 16, 24, observe(), [4], "cpu"))
    with torch.inference_mode():
        for _ in range(24):
            ppo.act(observe())
            ppo.process_env_step(observe(), torch.randn(16), torch.zeros(16), {})
        ppo.compute_returns(observe())
    return Case(ppo.update, [actor, critic], lambda: ppo.learning_rate)


def torchrl_sac(hidden: int | None) -> Case:
    """TorchRL has losses but no update method, so this is that of its SAC example."""
    from tensordict import TensorDict
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import modules, objectives

    cells = [hidden or 256] * 2
    layers = modules.MLP(3, 2, num_cells=cells, activation_class=nn.ReLU), NormalParamExtractor()
    actor = modules.ProbabilisticActor(
        TensorDictModule(nn.Sequential(*layers), ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=modules.TanhNormal,
    )
    value = modules.MLP(4, 1, num_cells=cells, activation_class=nn.ReLU)
    critic = modules.ValueOperator(value, in_keys=["action", "observation"])
    loss = objectives.SACLoss(actor, critic, target_entropy=-1.0)
    loss.make_value_estimator(gamma=0.99)
    targets = objectives.SoftUpdate(loss, eps=0.995)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4)

    def update(batch: Any) -> Any:
        losses = loss(batch)
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()
        return losses.detach()

    ends = {key: torch.zeros(256, 1, dtype=torch.bool) for key in ("done", "terminated")}
    after = {"observation": torch.randn(256, 3), "reward": torch.randn(256, 1), **ends}
    rows = {"observation": torch.randn(256, 3), "action": torch.rand(256, 1), "next": after}
    return Case(update, [loss], lambda: None, (TensorDict(rows, batch_size=[256]),))


def skrl_sac(hidden: int | None) -> Case:
    from skrl.agents.torch.sac import SAC
    from skrl.memories.torch import RandomMemory
    from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

    box = functools.partial(gymnasium.spaces.Box, -1, 1)
    spaces: Any = {"observation_space": box((3,)), "action_space": box((1,)), "device": "cpu"}

    def network(inputs: str) -> list[dict[str, object]]:
        layers = [hidden or 256] * 2
        return [{"name": "net", "input": inputs, "layers": layers, "activations": "relu"}]

    models = {"policy": gaussian_model(**spaces, network=network("OBSERVATIONS"), output="ACTIONS")}
    for name in ("critic_1", "critic_2", "target_critic_1", "target_critic_2"):
        inputs = network("concatenate([OBSERVATIONS, ACTIONS])")
        models[name] = deterministic_model(**spaces, network=inputs, output="ONE")
    memory = RandomMemory(memory_size=500, num_envs=1, device="cpu")
    experiment = {"directory": tempfile.mkdtemp(), "write_interval": 100, "checkpoint_interval": 0}
    agent = SAC(models=models, memory=memory, cfg={"experiment": experiment}, **spaces)
    agent.init()
    for _ in range(400):
        memory.add_samples(
            **{name: torch.randn(1, 3) for name in ("observations", "next_observations")},
            **{name: torch.rand(1, 1) for name in ("actions", "rewards")},
            terminated=torch.zeros(1, 1, dtype=torch.bool),
        )
    times: dict[str, object] = {"timestep": 0, "timesteps": 1}
    return Case(agent.update, [*models.values()], lambda: dict(agent.tracking_data), kwargs=times)


CASES: dict[str, Callable[[int | None], Case]] = {
    **{
        f"{'sb3-contrib' if x in ('TQC', 'CrossQ') else 'SB3'} {x}": functools.partial(
            stable_baselines, x
        )
        for x in ("SAC", "TD3", "DQN", "PPO", "A2C", "TQC", "CrossQ")
    },
    "rsl_rl PPO": rsl_rl_ppo,
    "TorchRL SAC": torchrl_sac,
    "skrl SAC": skrl_sac,
}
