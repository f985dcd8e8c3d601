"""SAC in float64 torch, from its papers and torch's own layers, optimisers and distributions."""

import copy
import math

import numpy as np
import torch
from torch import nn

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU, "gelu": nn.GELU}


def splitmix64(key, index):
    with np.errstate(over="ignore"):
        z = np.uint64(key) + (np.uint64(index) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return z ^ (z >> np.uint64(31))


class CounterRNG:
    """The generator of `julia/src/trace/random.jl`."""

    def __init__(self, seed):
        self.seed, self.draws = seed, 0

    def bits(self, shape):
        key = splitmix64(splitmix64(self.seed, 0), self.draws)
        self.draws += 1
        return splitmix64(key, np.arange(math.prod(shape))).reshape(shape)

    def uniform(self, shape, precision=53):
        return (self.bits(shape) >> np.uint64(64 - precision)) / 2.0**precision

    def normal(self, shape):
        bits = self.bits(shape)
        radius = np.sqrt(-2 * np.log(((bits >> np.uint64(33)) + 0.5) / 2**31))
        return radius * np.cos((bits & np.uint64(2**31 - 1)) * (2 * np.pi / 2**31))


class Actor(nn.Module):
    def __init__(self, inputs, hidden, outputs, activation):
        super().__init__()
        self.latent_pi = nn.Sequential()
        for width in hidden:
            self.latent_pi.extend([nn.Linear(inputs, width), activation()])
            inputs = width
        self.mu, self.log_std = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)

    def forward(self, obs, noise):
        latent = self.latent_pi(obs)
        normal = torch.distributions.Normal(
            self.mu(latent), self.log_std(latent).clamp(-20, 2).exp()
        )
        raw = normal.mean + normal.stddev * noise
        action = raw.tanh()
        return action, (normal.log_prob(raw) - torch.log(1 - action**2 + 1e-6)).sum(-1)


def critic_network(inputs, hidden, activation, layer_norm):
    network = nn.Sequential()
    for width in hidden:
        norm = [nn.LayerNorm(width)] if layer_norm else []
        network.extend([nn.Linear(inputs, width), *norm, activation()])
        inputs = width
    return network.append(nn.Linear(inputs, 1))


def n_step_batch(data, starts, n_steps, gamma):
    """Returns over consecutive steps of one environment, by a plain loop."""
    rewards, lasts, discounts = [], [], []
    for start in starts:
        last = start
        while last - start + 1 < n_steps and last + 1 < len(data["obs"]):
            if data["terminated"][last]:
                break
            last += 1
        rewards.append(sum(gamma**k * r for k, r in enumerate(data["reward"][start : last + 1])))
        discounts.append(0.0 if data["terminated"][last] else gamma ** (last - start + 1))
        lasts.append(last)
    fields = data["obs"][starts], data["action"][starts], rewards, data["next_obs"][lasts]
    return [torch.tensor(np.array(x, np.float64)) for x in (*fields, discounts)]


class Reference(nn.Module):
    """Takes the arguments that the agent was given, and resolves their defaults for itself."""

    def __init__(self, weights, obs_dim, action_dim, hidden, **options):
        super().__init__()
        self.option, self.action_dim = options.get, action_dim
        option, activation = options.get, ACTIVATIONS[options.get("activation", "relu")]
        self.actor = Actor(obs_dim, option("actor_hidden", hidden), action_dim, activation)
        shape = obs_dim + action_dim, option("critic_hidden", hidden), activation
        self.critic = nn.ModuleDict(
            {
                f"qf{i}": critic_network(*shape, option("layer_norm"))
                for i in range(option("n_critics", 2))
            }
        )
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_ent_coef = nn.Parameter(torch.zeros(1))
        self.double().load_state_dict({key: torch.tensor(x) for key, x in weights.items()})

        self.rng, self.updates = CounterRNG(option("seed", 0)), 0
        self.gamma, self.tau = option("gamma", 0.99), option("tau", 0.005)
        self.target_entropy = option("target_entropy", -action_dim)
        lr, decay = option("lr", 3e-4), option("weight_decay", 0.0)
        self.optimisers = {
            name: torch.optim.AdamW(params, option(f"{name}_lr", lr), weight_decay=shrink)
            for name, params, shrink in [
                ("actor", self.actor.parameters(), decay),
                ("critic", self.critic.parameters(), decay),
                ("alpha", [self.log_ent_coef], 0.0),
            ]
        }

    def values(self, critics, obs, action):
        rate, values = self.option("dropout", 0.0), []
        for network in critics.values():
            x = torch.cat([obs, action], -1)
            for module in network[:-1]:
                x = module(x)
                if rate and isinstance(module, nn.Linear):
                    kept = self.rng.uniform(x.shape, precision=24) >= np.float32(rate)
                    x = x * torch.tensor(kept) / (1 - rate)
            values.append(network[-1](x)[:, 0])
        return torch.stack(values)

    def critic_loss(self, batch, noise, alpha):
        obs, action, reward, next_obs, discount = batch
        chosen = slice(None)
        if subset := self.option("target_critics"):
            chosen = np.argsort(self.rng.uniform((len(self.critic),)))[:subset]
        with torch.no_grad():
            next_action, logp = self.actor(next_obs, noise)
            value = self.values(self.critic_target, next_obs, next_action)[chosen].amin(0)
            target = reward + discount * (value - alpha * logp)
        values = self.values(self.critic, obs, action)
        return 0.5 * sum(nn.functional.mse_loss(q, target) for q in values)

    def policy_losses(self, obs, noise, alpha):
        action, logp = self.actor(obs, noise)
        values = self.values(self.critic, obs, action)
        how = self.option("actor_q", "mean" if self.option("target_critics") else "min")
        actor_loss = (alpha * logp - (values.mean(0) if how == "mean" else values.amin(0))).mean()
        return actor_loss, -(self.log_ent_coef * (logp.detach() + self.target_entropy)).mean()

    def gradients(self, data, noise):
        batch = n_step_batch(data, range(len(data["obs"])), 1, self.gamma)
        noise, alpha = torch.tensor(noise), self.log_ent_coef.exp().item()
        losses = self.critic_loss(batch, noise[1], alpha)
        losses = losses, *self.policy_losses(batch[0], noise[0], alpha)
        grads = {}
        for loss, owner in zip(losses, ["critic", "actor", "log_ent_coef"], strict=True):
            named = {k: p for k, p in self.named_parameters() if k.partition(".")[0] == owner}
            grads |= zip(named, torch.autograd.grad(loss, list(named.values())), strict=True)
        names = "critic_loss", "actor_loss", "alpha_loss"
        return {name: loss.item() for name, loss in zip(names, losses, strict=True)}, grads

    def descend(self, name, loss):
        optimiser = self.optimisers[name]
        optimiser.zero_grad()
        loss.backward()
        if name != "alpha" and (limit := self.option("max_grad_norm")):
            nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], limit)
        optimiser.step()

    def update(self, data, batch_size):
        """One update, on a batch and noise that it draws as the agent does."""
        starts = (self.rng.uniform((batch_size,)) * len(data["obs"])).astype(int)
        noise = torch.tensor(self.rng.normal((2, batch_size, self.action_dim)))
        batch = n_step_batch(data, starts, self.option("n_steps", 1), self.gamma)
        alpha = self.log_ent_coef.exp().item()

        critic_loss = self.critic_loss(batch, noise[1], alpha)
        self.descend("critic", critic_loss)
        # Dropout's counter moves on even when the actor rests.
        actor_loss, alpha_loss = self.policy_losses(batch[0], noise[0], alpha)
        if self.updates % self.option("policy_delay", 1) == 0:
            self.descend("actor", actor_loss)
            self.actor_loss = actor_loss.item()
            if self.option("learn_alpha", True):
                self.descend("alpha", alpha_loss)
        if self.updates % self.option("target_update_interval", 1) == 0:
            pairs = zip(self.critic_target.parameters(), self.critic.parameters(), strict=True)
            for target, source in pairs:
                target.lerp_(source.detach(), self.tau)
        self.updates += 1
        return {"critic_loss": critic_loss.item(), "actor_loss": self.actor_loss, "alpha": alpha}
