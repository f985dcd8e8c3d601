"""SAC in JAX, with the whole loop under one `jit`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks import _sac_problem as sac
from benchmarks._measure import Contender, lowered

_ADAM = optax.adam(sac.LR)


class _Learned(NamedTuple):
    params: Any
    adam: Any

    @classmethod
    def start(cls, params: Any) -> "_Learned":
        return cls(params, _ADAM.init(params))

    def stepped(self, grads: Any) -> "_Learned":
        updates, adam = _ADAM.update(grads, self.adam)
        return _Learned(optax.apply_updates(self.params, updates), adam)


def contender(problem: sac.Problem, vmapped: bool, options: dict[str, Any]) -> Contender:
    """`vmapped` stacks the two critics' weights. Which form is faster depends on the size."""
    actor, critics = jax.tree.map(lambda x: jnp.array(x.T), (problem.actor, problem.critics))
    if vmapped:
        critics = jax.tree.map(lambda *arrays: jnp.stack(arrays), *critics)
    learned = map(_Learned.start, (actor, critics, jnp.zeros(())))
    state = (*learned, jax.tree.map(jnp.copy, critics))
    transitions, key = jax.device_put(problem.transitions), jax.random.key(0)

    @partial(jax.jit, donate_argnums=0, compiler_options=options)
    def loop(state: Any, transitions: Any, draws: Any) -> Any:
        return jax.lax.scan(partial(_update, transitions), state, draws)

    @jax.jit
    def draw(key: jax.Array) -> Any:
        """All steps' random numbers at once, which is faster than drawing them in the loop."""
        key, a, b = jax.random.split(key, 3)
        indices = jax.random.randint(a, problem.indices.shape, 0, sac.ROWS)
        return key, (indices, jax.random.normal(b, problem.noise.shape))

    def replay(draws: Any) -> Any:
        nonlocal state
        state, metrics = jax.block_until_ready(loop(state, transitions, draws))
        return metrics

    def run() -> None:
        nonlocal key
        key, draws = draw(key)
        replay(draws)

    def answer() -> list[jax.Array]:
        return [x[: sac.CHECKED_STEPS] for x in replay((problem.indices, problem.noise))]

    def module() -> str:
        return lowered(loop, state, transitions, (problem.indices, problem.noise))

    return Contender(run, len(problem.indices), answer, module=module)


def _network(layers: Any, x: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    weight, bias = layers[-1]
    return x @ weight + bias


def _sample(actor: Any, obs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean, log_std = jnp.split(_network(actor, obs), 2, axis=-1)
    log_std = jnp.clip(log_std, *sac.LOG_STD_RANGE)
    action = jnp.tanh(mean + jnp.exp(log_std) * noise)
    squash = jnp.log(1 - action**2 + sac.SQUASH_EPSILON)
    return action, (-0.5 * noise**2 - log_std - sac.HALF_LOG_2PI - squash).sum(-1)


def _values(critics: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
    x = jnp.concatenate([obs, action], axis=-1)
    is_stacked = isinstance(critics[0], tuple)
    if is_stacked:
        return jax.vmap(_network, (0, None))(critics, x)[..., 0]
    return jnp.stack([_network(critic, x)[:, 0] for critic in critics])


def _update(transitions: Any, state: Any, draws: Any) -> Any:
    (actor, critics, log_alpha, targets), (indices, noise) = state, draws
    obs, action, reward, next_obs, terminated = (field[indices] for field in transitions)
    alpha = jnp.exp(log_alpha.params)

    next_action, next_logp = _sample(actor.params, next_obs, noise[1])
    next_value = _values(targets, next_obs, next_action).min(0) - alpha * next_logp
    target = reward + sac.GAMMA * (1 - terminated) * next_value

    def critic_loss(params: Any) -> jax.Array:
        return 0.5 * ((_values(params, obs, action) - target) ** 2).mean(1).sum()

    critic_value, grads = jax.value_and_grad(critic_loss)(critics.params)
    critics = critics.stepped(grads)

    def actor_loss(params: Any) -> tuple[jax.Array, jax.Array]:
        own_action, logp = _sample(params, obs, noise[0])
        return (alpha * logp - _values(critics.params, obs, own_action).min(0)).mean(), logp

    (actor_value, logp), grads = jax.value_and_grad(actor_loss, has_aux=True)(actor.params)
    log_alpha = log_alpha.stepped(action.shape[-1] - logp.mean())
    targets = optax.incremental_update(critics.params, targets, sac.TAU)
    return (actor.stepped(grads), critics, log_alpha, targets), (critic_value, actor_value, alpha)
