"""Other libraries' own update methods, with no line changed but the wrap, against eager torch."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import hotloop
from support.fusing import matches_eager, regression

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks._update_methods import CASES, stable_baselines

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::RuntimeWarning")]
SMALL = {
    "SB3 TD3": lambda x: stable_baselines("TD3", x, target_policy_noise=0),
    # A bias before a batch norm has a gradient of nothing but rounding, which Adam would scale up.
    "sb3-contrib CrossQ": lambda x: stable_baselines(
        "CrossQ", x, {"optimizer_kwargs": {"eps": 1e-3}}
    ),
    "SB3 PPO": lambda x: stable_baselines("PPO", x, n_steps=160, n_epochs=3, target_kl=0.001),
}


@pytest.fixture(autouse=True)
def fixed_draws(monkeypatch):
    """A program's draws are not eager torch's, so those that the updates make are held fixed."""

    def noise(shape, dtype, device):
        return torch.arange(np.prod(shape).item(), dtype=dtype).sin().reshape(shape)

    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", noise)
    monkeypatch.setattr(torch, "randperm", lambda n, **options: torch.arange(n).flip(0))
    monkeypatch.setattr(torch, "randint", lambda low, high, size: torch.arange(*size) * 5 % high)


LONG = (pytest.mark.slow, pytest.mark.long)


@pytest.mark.parametrize("name", [pytest.param(x, marks=LONG * ("contrib" in x)) for x in CASES])
def test_weights_counters_and_logs_match_eager(name):
    outcomes = []
    for wrap in (lambda x: x, hotloop.fuse):
        torch.manual_seed(0), np.random.seed(0)
        case = SMALL.get(name, CASES[name])(16)
        update = wrap(case.update)
        results = [
            update(*copy.deepcopy(case.args), **case.kwargs)
            for _ in range(1 if "rsl" in name else 5)
        ]
        results = [x.to_dict() if hasattr(x, "to_dict") else x for x in results]
        states = [
            {k: v for k, v in x.state_dict().items() if torch.is_tensor(v)} for x in case.modules
        ]
        outcomes.append((results, states, case.logged(), np.random.rand()))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=2e-3, atol=5e-5)
    assert "Updated in place" in update.explain() or "branch" in update.explain().lower()
    assert update.recordings <= 8


@pytest.mark.slow
@pytest.mark.long
def test_a_packages_sampler_that_cannot_be_compiled_is_left_to_the_host(monkeypatch):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    monkeypatch.undo()  # the host makes eager torch's very draws

    def make():
        s, sampler = regression(), SliceSampler(num_slices=2, traj_key="episode")
        buffer = ReplayBuffer(storage=LazyTensorStorage(40), sampler=sampler, batch_size=6)
        buffer.extend(TensorDict({"x": torch.randn(40, 4), "episode": torch.arange(40) // 8}, [40]))
        s.step = lambda: s.descend(
            s.model(buffer.sample().view(2, 3).permute(1, 0)["x"]).square().sum()
        )
        return s

    assert matches_eager(make, lambda step, s: [step() for _ in range(4)]).recordings <= 2


def test_lightnings_manual_optimisation_keeps_its_step_count_and_logs():
    import pytorch_lightning as lightning

    class Model(lightning.LightningModule):
        def __init__(self, wrap):
            super().__init__()
            self.net, self.automatic_optimization = torch.nn.Linear(4, 1), False
            self.fused = wrap(self.update)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

        def update(self, x):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss := self.net(x).square().mean())
            optimizer.step()
            self.log("loss", loss, on_epoch=True)

        def training_step(self, x, index):
            self.fused(x)

    outcomes = []
    for wrap in (lambda x: x, hotloop.fuse):
        torch.manual_seed(0)
        off = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
        trainer = lightning.Trainer(max_epochs=2, enable_model_summary=False, **off)
        trainer.fit(model := Model(wrap), torch.utils.data.DataLoader(torch.randn(24, 4), 4))
        outcomes.append((trainer.global_step, model.state_dict(), trainer.callback_metrics))
    torch.testing.assert_close(outcomes[1], outcomes[0])
    assert (outcomes[1][0], model.fused.recordings <= 6) == (12, True)
