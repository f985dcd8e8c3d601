"""Updates written in the manner of public RL and embedding code, against eager torch.

Those that draw random numbers go through `verify=True`, which gives eager torch the same draws.
"""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import distributions as D
from torch import nn, optim
from torch.nn import functional as F

import hotloop
from support.fusing import Twins, assert_close, mlp, state_of

pytestmark = pytest.mark.host_independent
STEPS, BATCH, OBS, ACT = 7, 8, 3, 2


@pytest.fixture(scope="module")
def batch():
    def draw(*shape):
        return torch.randn(STEPS, BATCH, *shape, generator=generator)

    generator = torch.Generator().manual_seed(0)
    return {
        "obs": draw(OBS),
        "next": draw(OBS),
        "act": draw(ACT).tanh(),
        "noise": draw(ACT),
        "reward": draw(1),
        "done": (draw(1) > 1).float(),
        "choice": (draw(1) > 0).long(),
    }


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def check_with_draws(make, *args, backend="native"):
    """Verified steps agree with eager, and one run on `backend` agrees with those steps."""
    states = []
    for options in ({"verify": True}, {"backend": backend}):
        torch.manual_seed(0)
        s = make()
        results = hotloop.fuse(s.step, **options).run(*args, steps=STEPS)
        states.append((state_of(s), results))
    assert_close(*states)


class Squashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(OBS, 8, 2 * ACT)
        self.register_buffer("scale", torch.full((ACT,), 2.0))

    def forward(self, obs):
        mean, log_std = self.body(obs).chunk(2, -1)
        normal = D.Normal(mean, (-5 + 3.5 * (log_std.tanh() + 1)).exp())
        raw = normal.rsample()
        log_prob = normal.log_prob(raw)
        log_prob -= torch.log(self.scale * (1 - raw.tanh().pow(2)) + 1e-6)
        return raw.tanh() * self.scale, log_prob.sum(1, keepdim=True)


def test_single_file_sac_with_a_float_temperature_and_its_own_replay(batch):
    replay = {key: x.flatten(0, 1) for key, x in batch.items()}

    def make():
        s = SimpleNamespace(
            actor=Squashed(), alpha=1.0, log_alpha=torch.zeros(1, requires_grad=True)
        )
        s.qs = nn.ModuleList(mlp(OBS + ACT, 8, 1) for _ in range(2))
        s.targets = copy.deepcopy(s.qs)
        s.optimizers = [
            optim.Adam(x) for x in (s.qs.parameters(), s.actor.parameters(), [s.log_alpha])
        ]

        def values(nets, obs, act):
            return [net(torch.cat([obs, act], 1)) for net in nets]

        def step():
            rows = torch.randint(0, STEPS * BATCH, size=(BATCH,))
            b = SimpleNamespace(**{key: x[rows] for key, x in replay.items()})
            with torch.no_grad():
                act, log_prob = s.actor(b.next)
                soft = torch.min(*values(s.targets, b.next, act)) - s.alpha * log_prob
                target = b.reward + (1 - b.done) * 0.99 * soft
            q_loss = sum(F.mse_loss(q, target) for q in values(s.qs, b.obs, b.act))
            descend(s.optimizers[0], q_loss)
            act, log_prob = s.actor(b.obs)
            descend(
                s.optimizers[1], (s.alpha * log_prob - torch.min(*values(s.qs, b.obs, act))).mean()
            )
            descend(s.optimizers[2], (-s.log_alpha.exp() * (log_prob.detach() - ACT)).mean())
            s.alpha = s.log_alpha.exp().item()
            for new, old in zip(s.qs.parameters(), s.targets.parameters(), strict=True):
                old.data.copy_(0.005 * new.data + 0.995 * old.data)
            return q_loss.item()

        s.step = step
        return s

    check_with_draws(make)


def test_td3_delays_its_actor_by_a_step_number(batch):
    def make():
        s = SimpleNamespace(actor=mlp(OBS, 8, ACT), critic=mlp(OBS + ACT, 8, 2))
        s.targets = copy.deepcopy([s.actor, s.critic])
        s.optimizers = [optim.Adam(x.parameters()) for x in (s.actor, s.critic)]

        def step(b, count):
            with torch.no_grad():
                act = (s.targets[0](b["next"]).tanh() + (b["noise"] * 0.2).clamp(-0.5, 0.5)).clamp(
                    -1, 1
                )
                best, _ = s.targets[1](torch.cat([b["next"], act], 1)).min(1, keepdim=True)
            q = s.critic(torch.cat([b["obs"], b["act"]], 1))
            loss = F.mse_loss(q, (b["reward"] + 0.99 * best).expand_as(q))
            descend(s.optimizers[1], loss)
            if count % 2 == 0:
                q = s.critic(torch.cat([b["obs"], s.actor(b["obs"]).tanh()], 1))
                descend(s.optimizers[0], -q[:, 0].mean())
                for new, old in zip((s.actor, s.critic), s.targets, strict=True):
                    with torch.no_grad():
                        torch._foreach_lerp_([*old.parameters()], [*new.parameters()], 0.01)
            return loss

        s.step = step
        return s

    twins = Twins(make)
    for count in range(14):
        twins({key: x[count % STEPS] for key, x in batch.items()}, count)
        if count == 8:
            recordings = twins.fused.recordings
    assert twins.fused.recordings == recordings


def test_double_dqn_with_clipping_and_priorities(batch):
    def make():
        s = SimpleNamespace(q=mlp(OBS, 8, 2), target=mlp(OBS, 8, 2), priorities=torch.ones(2))
        s.optimizer = optim.RMSprop(s.q.parameters(), lr=1e-3)

        def step(b):
            with torch.no_grad():
                best = F.one_hot(s.q(b["next"]).argmax(1), 2)
                ahead = (s.target(b["next"]) * best).sum(1, keepdim=True)
                ahead[b["done"].bool()] = 0.0
            errors = F.smooth_l1_loss(
                s.q(b["obs"]).gather(1, b["choice"]), b["reward"] + ahead, reduction="none"
            )
            s.optimizer.zero_grad()
            errors.mean().backward()
            nn.utils.clip_grad_value_(s.q.parameters(), 0.1)
            s.optimizer.step()
            s.priorities.scatter_add_(0, b["choice"][:, 0], errors.detach()[:, 0])
            return errors.flatten().topk(2)[0]

        s.step = step
        return s

    Twins(make).exercise(batch)


def test_ppo_with_a_categorical_policy(batch):
    def make():
        s = SimpleNamespace(net=mlp(OBS, 8, 3, activation=nn.Tanh))
        s.optimizer = optim.Adam(s.net.parameters(), eps=1e-5)

        def step(b):
            out = s.net(b["obs"])
            policy, advantage = D.Categorical(logits=out[:, :2]), b["reward"].view(-1)
            log_ratio = policy.log_prob(b["choice"].view(-1)) + 0.7
            ratio = log_ratio.exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
            loss += 0.5 * (out[:, 2] - advantage).pow(2).mean() - 0.01 * policy.entropy().mean()
            s.optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(s.net.parameters(), 0.5)
            s.optimizer.step()
            return {"clipped": ((ratio - 1).abs() > 0.2).float().mean().item(), "norm": norm}

        s.step = step
        return s

    Twins(make).exercise(batch)


def test_legged_ppo_keeps_its_distribution_and_adapts_a_tensor_learning_rate(batch):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.std = (
                mlp(OBS, 8, ACT, activation=nn.ELU),
                nn.Parameter(torch.ones(ACT)),
            )
            self.distribution = None

        def observe(self, obs):
            mean = self.actor(obs)
            self.distribution = D.Normal(mean, self.std.expand_as(mean))

        @property
        def entropy(self):
            return self.distribution.entropy().sum(-1)

    def make():
        s = SimpleNamespace(policy=Policy(), lr=torch.tensor(1e-2))
        s.optimizer = optim.Adam(s.policy.parameters(), lr=s.lr)

        def step(b):
            s.policy.observe(b["obs"])
            with torch.inference_mode():
                kl = D.kl_divergence(D.Normal(b["noise"], 1.0), s.policy.distribution).mean()
            s.lr.copy_(torch.where(kl > 0.5, s.lr / 1.5, s.lr * 1.5).clamp(1e-5, 1e-2))
            log_prob = s.policy.distribution.log_prob(b["act"]).sum(-1, keepdim=True)
            descend(s.optimizer, -(log_prob * b["reward"]).mean() - 0.01 * s.policy.entropy.mean())

        s.step = step
        return s

    twins = Twins(make)
    twins.exercise(batch)
    assert_close(twins.ours.policy.distribution.loc, twins.eager.policy.distribution.loc)
    for _ in range(3):  # collecting a rollout replaces the distribution
        recordings = twins.fused.recordings
        twins.both(lambda s: s.policy.observe(torch.randn(5, OBS)))
        twins.run(batch)
    assert twins.fused.recordings == recordings


def test_stable_baselines3s_own_networks(batch):
    from gymnasium.spaces import Box
    from stable_baselines3.common.utils import polyak_update
    from stable_baselines3.sac.policies import SACPolicy

    def make():
        policy = SACPolicy(Box(-9, 9, (OBS,)), Box(-1, 1, (ACT,)), lambda _: 1e-3, net_arch=[8])

        def step(b):
            policy.set_training_mode(True)
            act, log_prob = policy.actor.action_log_prob(b["obs"])
            with torch.no_grad():
                ahead = torch.cat(policy.critic_target(b["next"], policy.actor(b["next"])), 1)
                target = b["reward"] + ahead.min(1, keepdim=True)[0]
            loss = 0.5 * sum(F.mse_loss(q, target) for q in policy.critic(b["obs"], b["act"]))
            descend(policy.critic.optimizer, loss)
            q = torch.cat(policy.critic(b["obs"], act), 1).min(1)[0]
            descend(policy.actor.optimizer, (0.2 * log_prob - q).mean())
            polyak_update(policy.critic.parameters(), policy.critic_target.parameters(), 0.005)
            return loss.item()

        policy.set_training_mode(False)
        return SimpleNamespace(policy=policy, step=step)

    check_with_draws(make, batch)


def test_a_latent_world_model_over_a_horizon(batch):
    def two_hot(x, bins=7):
        position = (x.sign() * x.abs().log1p()).clamp(-2.9, 2.9) + 3
        low, hot = position.floor().long(), torch.zeros(len(x), bins)
        return hot.scatter_(1, low, 1 - position.frac()).scatter_(1, low + 1, position.frac())

    def make():
        s = SimpleNamespace(task=nn.Embedding(2, 2), scale=torch.ones(1))
        s.encoder = nn.Sequential(
            nn.Linear(OBS + 2, 8), nn.LayerNorm(8), nn.Mish(), nn.Dropout(0.1)
        )
        s.dynamics, s.reward = nn.GRUCell(ACT, 8), nn.Linear(8, 7)
        s.model = nn.ModuleList([s.task, s.encoder, s.dynamics, s.reward])
        s.optimizer = optim.AdamW(s.model.parameters())

        def encode(obs, task):
            z = s.encoder(torch.cat([obs, s.task(task[:, 0])], -1))
            return z.view(-1, 2, 4).softmax(-1).flatten(1)

        def step(b):
            s.model.train()
            with torch.no_grad():
                goal = encode(b["next"], b["choice"])
            zs, loss = torch.empty(3, BATCH, 8), 0
            zs[0] = z = encode(b["obs"], b["choice"])
            for t in range(2):
                zs[t + 1] = z = s.dynamics(b["act"], z)
                loss += 0.5**t * F.mse_loss(z, goal)
            loss = loss - (s.reward(zs).log_softmax(-1) * two_hot(b["reward"])).sum(-1).mean()
            loss.register_hook(lambda grad: grad / 2)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(s.model.parameters(), 20)
            s.optimizer.step()
            s.optimizer.zero_grad(set_to_none=True)
            ordered = b["reward"].sort(0).values
            s.scale.data.lerp_((ordered[-2] - ordered[1]).clamp(min=1), 0.01)
            s.model.eval()
            return {"loss": float(loss.mean().item()), "norm": float(norm)}

        s.step = step
        return s

    check_with_draws(make, batch)


def test_an_ensemble_under_vmap_and_an_attention_layer(batch):
    def make():
        members = [mlp(4, 8, 1) for _ in range(3)]
        s = SimpleNamespace(
            weights=torch.func.stack_module_state(members)[0], lift=nn.Linear(OBS, 4)
        )
        s.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
        s.optimizer = optim.SGD([*s.weights.values(), *s.attention.parameters()], lr=0.05)

        def step(b):
            z = s.attention(s.lift(b["obs"]))
            q = torch.vmap(lambda w: torch.func.functional_call(members[0], w, z))(s.weights)
            descend(s.optimizer, (q - b["reward"]).square().mean())
            return q.logsumexp(0)

        s.step = step
        return s

    Twins(make).exercise(batch)


def test_an_agent_class_with_truncated_noise_and_a_contrastive_loss(batch):
    class Truncated(D.Normal):
        def sample(self, clip):
            noise = D.utils._standard_normal(self.loc.shape, self.loc.dtype, self.loc.device)
            x = self.loc + (noise * self.scale).clamp(-clip, clip)
            return x - x.detach() + x.clamp(-1, 1).detach()

    class Agent:
        def __init__(self):
            self.encoder = nn.Sequential(nn.Linear(OBS, 4, bias=False), nn.BatchNorm1d(4))
            self.actor, self.critic = mlp(4, 8, ACT), mlp(4 + ACT, 8, 1)
            self.optimizers = [
                optim.SGD(x.parameters(), 0.01, 0.9)
                for x in (self.encoder, self.actor, self.critic)
            ]

        def update_critic(self, z, b):
            logits = torch.einsum("id,jd->ij", F.normalize(z), F.normalize(self.encoder(b["next"])))
            loss = F.cross_entropy(logits, torch.arange(BATCH))
            loss = loss + F.mse_loss(self.critic(torch.cat([z, b["act"]], -1)), b["reward"])
            self.optimizers[0].zero_grad(set_to_none=True)
            descend(self.optimizers[2], loss)
            self.optimizers[0].step()
            return {"critic": loss.item()}

        def step(self, b, frame):
            z, metrics = self.encoder(b["obs"]), {}
            metrics.update(self.update_critic(z, b))
            self.critic.requires_grad_(False)
            mean = self.actor(z.detach()).tanh()
            policy = Truncated(mean, torch.ones_like(mean) * max(0.1, math.exp(-frame / 9)))
            q = self.critic(torch.cat([z.detach(), policy.sample(clip=0.3)], -1))
            descend(self.optimizers[1], -q.mean())
            self.critic.requires_grad_(True)
            return metrics | {"entropy": policy.entropy().sum(-1).mean().item()}

    check_with_draws(Agent, batch, 5, backend="xla")


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch's own Adagrad
@pytest.mark.parametrize(
    ("optimizer", "options", "backend"),
    [
        (optim.SparseAdam, {"sparse": True}, "native"),
        (optim.SparseAdam, {"sparse": True}, "xla"),
        (optim.SGD, {"sparse": True, "padding_idx": 0}, "native"),
        (optim.Adagrad, {"sparse": True}, "native"),
        (optim.Adam, {}, "native"),
    ],
)
def test_skip_gram_with_negative_samples(optimizer, options, backend):
    def make():
        s = SimpleNamespace(tables=nn.ModuleList(nn.Embedding(20, 4, **options) for _ in range(2)))
        s.optimizer = optimizer(list(s.tables.parameters()), lr=0.05)

        def step(center, context, negatives):
            word = s.tables[0](center)
            good = F.logsigmoid((word * s.tables[1](context)).sum(1).clamp(-10, 10))
            bad = F.logsigmoid(-torch.bmm(s.tables[1](negatives), word.unsqueeze(2)).squeeze())
            loss = -(good + bad.sum(1)).mean()
            descend(s.optimizer, loss)
            return loss

        s.step = step
        return s

    ids = torch.randint(20, (STEPS, BATCH, 5), generator=torch.Generator().manual_seed(0))
    twins = Twins(make, backend=backend)
    twins.exercise(ids[..., 0], ids[..., 1], ids[..., 2:])
    assert twins.ours.tables[1].weight.grad.is_sparse == bool(options)
    assert (twins.fused.compilations, twins.fused.recordings) == (1, 2)
