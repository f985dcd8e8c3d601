# Soft Actor-Critic (Haarnoja et al. 2018, arXiv:1812.05905), in Stable-Baselines3's order of steps.
#
# An actor is `(; layers, mean, log_std)` and a critic is `(; layers, value)`: a vector of hidden
# layers, and heads. A batch is `(; obs, action, reward, next_obs, discount, weight)`, with one
# column per transition. `discount` is 0 where an episode terminated, and `weight` is each
# transition's share of a mean. `J_Q`, `J_π` and `J_α` are the paper's three objectives.

"""
    SACConfig(; options...)

The choices that shape a SAC program. Numbers that may change between calls are in
[`sac_settings`](@ref).

- `activation = relu`: applied after each hidden layer.
- `dropout = 0.0`: its rate in the critics (DroQ, arXiv:2110.02034). A critic's layer that has a
  `scale` and a `shift` is normalised after it.
- `target_critics = nothing`: how many critics, drawn anew each step, form the target (REDQ,
  arXiv:2101.05982). By default all do.
- `mean_q = false`: whether the actor climbs the critics' mean, and not their minimum.
- `policy_delay = 1`, `target_interval = 1`: the actor and α, and the targets, move on the first
  step and then on every so many.
- `learn_alpha = true`.

```julia
droq = SACConfig(; dropout = 0.01, mean_q = true, policy_delay = 20)
```
"""
Base.@kwdef struct SACConfig
    activation::Function = relu
    dropout::Float64 = 0.0
    target_critics::Union{Int, Nothing} = nothing
    mean_q::Bool = false
    policy_delay::Int = 1
    target_interval::Int = 1
    learn_alpha::Bool = true
end

"""
    sac_settings(action_dim; settings...)

The numbers of an update, by default Stable-Baselines3's. `max_grad_norm = nothing` turns clipping
off.

```julia
sac_settings(2; gamma = 0.9).target_entropy == -2  # true
```
"""
function sac_settings(
    action_dim::Int;
    gamma = 0.99,
    tau = 0.005,
    actor_lr = 3.0e-4,
    critic_lr = 3.0e-4,
    alpha_lr = 3.0e-4,
    target_entropy = -float(action_dim),
    weight_decay = nothing,
    max_grad_norm = nothing,
)
    rates = (; actor_lr, critic_lr, alpha_lr)
    return (; gamma, tau, rates..., target_entropy, weight_decay, max_grad_norm)
end

"`1 - tanh(u)^2`, without the cancellation that loses its digits as the action saturates."
function tanh_slope(u)
    e = exp(-2 * ifelse(u < 0, -u, u))
    return 4 * e / (1 + e)^2
end

"One dense layer whose outputs are `a`'s and then `b`'s, so that both take one matrix product."
stacked(a, b) = (; weight = hcat(a.weight, b.weight), bias = vcat(a.bias, b.bias))

"""
    sample_action(config, actor, obs, noise) -> (action, logp)

An action in [-1, 1] for each column of `obs`, from standard normal `noise` of the same size as the
actions, and its log-probability. [`sac_update`](@ref) has an example.
"""
function sample_action(config::SACConfig, actor, obs, noise)
    hidden = foldl((x, layer) -> config.activation.(dense(layer, x)), actor.layers; init = obs)
    heads, n = dense(stacked(actor.mean, actor.log_std), hidden), size(noise, 1)
    mean, log_std = heads[1:n, :], clamp.(heads[(n + 1):end, :], -20, 2)
    u = mean .+ exp.(log_std) .* noise
    gaussian = noise.^2 .* like(noise, -0.5) .- like(noise, log(2π) / 2) .- log_std
    return tanh.(u), sum(gaussian .- log.(tanh_slope.(u) .+ like(u, 1.0e-6)); dims = 1)
end

"One critic's value of each column of `obs` and `action`."
function q_value(config::SACConfig, rng, critic, obs, action)
    x = vcat(obs, action)
    for layer in critic.layers
        x = dense(layer, x)
        config.dropout > 0 && (x = dropout(rng, x, config.dropout))
        haskey(layer, :scale) && (x = layer_norm(x, layer.scale, layer.shift))
        x = config.activation.(x)
    end
    return dense(critic.value, x)
end

lowest(values) = foldl((a, b) -> min.(a, b), values)

"The lowest value among the target critics, or among a random few of them."
function target_q(config::SACConfig, rng, targets, obs, action)
    value(critic) = q_value(config, rng, critic, obs, action)
    config.target_critics === nothing && return lowest(map(value, targets))
    # Ranking uniform draws gives a random subset without a sort.
    draws = rand(rng, Float64, length(targets))
    chosen = sum(draws' .< draws; dims = 2) .< config.target_critics
    left_out = fill(like(obs, Inf), 1, size(obs, 2))
    return lowest([when(() -> value(targets[i]), chosen[i], left_out) for i in eachindex(targets)])
end

"""
    soft_target(config, rng, actor, targets, batch, noise, α)

The soft Bellman target `r + γ (Q(s′, a′) - α log π(a′ | s′))`, with `a′` drawn with `noise` and `Q`
the lowest of the `targets`. `rng` is for dropout, and for choosing among them.
"""
function soft_target(config::SACConfig, rng, actor, targets, batch, noise, α)
    action, logp = sample_action(config, actor, batch.next_obs, noise)
    value = target_q(config, rng, targets, batch.next_obs, action) .- α .* logp
    return batch.reward .+ batch.discount .* value
end

"""
    critic_loss(config, rng, critics, batch, target)

Half the sum of the critics' mean squared errors from `target`, a [`soft_target`](@ref).
"""
function critic_loss(config::SACConfig, rng, critics, batch, target)
    errors = map(critic -> q_value(config, rng, critic, batch.obs, batch.action) .- target, critics)
    return sum(error -> sum(batch.weight .* error.^2), errors) / 2
end

"""
    actor_loss(config, rng, actor, critics, batch, noise, α)

The mean of `α log π - Q` over actions drawn with `noise`.
"""
function actor_loss(config::SACConfig, rng, actor, critics, batch, noise, α)
    action, logp = sample_action(config, actor, batch.obs, noise)
    values = map(critic -> q_value(config, rng, critic, batch.obs, action), critics)
    value = config.mean_q ? sum(values) ./ length(values) : lowest(values)
    return sum(batch.weight .* (α .* logp .- value))
end

"""
    temperature_loss(log_alpha, logp, batch, target_entropy)

The loss that moves α until the policy has the target entropy. `logp` is from
[`sample_action`](@ref).
"""
function temperature_loss(log_alpha, logp, batch, target_entropy)
    return -sum(batch.weight .* log_alpha .* (stop_gradient(logp) .+ like(logp, target_entropy)))
end

"""
    sac_gradients(config, rng, params, batch, noise, settings) -> (; losses, grads)

The three losses and their gradients, all at `params = (; actor, critics, targets, log_alpha)`.
`noise` is `(action_dim, batch, 2)`: for the actions at `obs`, then at `next_obs`.
"""
function sac_gradients(config::SACConfig, rng, params, batch, noise, settings)
    α, ε = exp.(params.log_alpha), noise[:, :, 1]
    _, logp = sample_action(config, params.actor, batch.obs, ε)
    target = soft_target(config, rng, params.actor, params.targets, batch, noise[:, :, 2], α)

    J_Q(critics) = critic_loss(config, rng, critics, batch, target)
    J_π(actor) = actor_loss(config, rng, actor, params.critics, batch, ε, α)
    J_α(log_alpha) = temperature_loss(log_alpha, logp, batch, settings.target_entropy)

    loss_Q, ∇Q = value_and_gradient(J_Q, params.critics)
    loss_π, ∇π = value_and_gradient(J_π, params.actor)
    loss_α, ∇α = value_and_gradient(J_α, params.log_alpha)
    return (;
        losses = (; critic_loss = loss_Q, actor_loss = loss_π, alpha_loss = loss_α),
        grads = (; critics = ∇Q, actor = ∇π, log_alpha = ∇α),
    )
end

"""
One Adam step down `loss`, from `(; params, state)` to `(; params, state, loss)`. The run stops
before anything that is not finite gets stored, with a message that calls the loss `name`.
"""
function descend(loss, name::String, before, lr; weight_decay = nothing, max_grad_norm = nothing)
    value, grads = value_and_gradient(loss, before.params)
    check(isfinite(value), "the $name loss is not finite")
    check(isfinite(global_norm(grads)), "the $name gradient is not finite")
    max_grad_norm === nothing || (grads = clip_norm(grads, max_grad_norm))
    adam = Adam(lr; weight_decay = something(weight_decay, 0))
    params, state = optimise(adam, before.params, grads, before.state)
    return (; params, state, loss = value)
end

"""
    sac_state(params)

What [`sac_update`](@ref) starts from, given `params = (; actor, critics, targets, log_alpha)`.
"""
function sac_state(params)
    trained = (; params.actor, params.critics, params.log_alpha)
    optimisers = map(x -> optimiser_state(Adam(0), x), trained)
    losses = map(_ -> fill(like(params.log_alpha, 0)), (; actor = 0, alpha = 0))
    return (; params, optimisers, losses, updates = fill(0), target_clock = fill(0))
end

is_due(clock, interval::Int) = interval == 1 ? true : rem.(clock, interval) .== 0

"""
    sac_update(config, rng, state, batch, noise, settings) -> (state, metrics)

One update of the critics, the actor, α and the targets. Both losses use α from before the step, and
the actor's uses the critics just updated. On a step that `policy_delay` skips, `metrics` repeats
the latest losses of the actor and α.

```julia
layer(inputs) = (; weight = zeros(inputs, 1), bias = zeros(1))
actor = (; layers = (), mean = layer(3), log_std = layer(3))
critics = [(; layers = (), value = layer(4))]
state = sac_state((; actor, critics, targets = critics, log_alpha = [0.0]))
obs, noise, config = ones(3, 8), zeros(1, 8, 2), SACConfig()
action, logp = sample_action(config, actor, obs, noise[:, :, 1])
batch = (; obs, action, reward = 2.0, next_obs = obs, discount = 0.0, weight = 1 / 8)
state, metrics = sac_update(config, CounterRNG(0), state, batch, noise, sac_settings(1))
metrics.critic_loss ≈ 2^2 / 2  # true
```
"""
function sac_update(config::SACConfig, rng, state, batch, noise, settings)
    (; params, optimisers, losses) = state
    old_critics = (; params = params.critics, state = optimisers.critics)
    old_actor = (; params = params.actor, state = optimisers.actor, loss = losses.actor)
    old_alpha = (; params = params.log_alpha, state = optimisers.log_alpha, loss = losses.alpha)
    regularisers = (; settings.weight_decay, settings.max_grad_norm)
    α, ε = exp.(params.log_alpha), noise[:, :, 1]
    actor_is_due = is_due(state.updates, config.policy_delay)

    target = soft_target(config, rng, params.actor, params.targets, batch, noise[:, :, 2], α)
    J_Q(θ) = critic_loss(config, rng, θ, batch, target)
    critics = descend(J_Q, "critic", old_critics, settings.critic_lr; regularisers...)

    actor = when(actor_is_due, old_actor) do
        J_π(ϕ) = actor_loss(config, rng, ϕ, critics.params, batch, ε, α)
        descend(J_π, "actor", old_actor, settings.actor_lr; regularisers...)
    end

    alpha = when(config.learn_alpha && actor_is_due, old_alpha) do
        _, logp = sample_action(config, params.actor, batch.obs, ε)
        J_α(log_alpha) = temperature_loss(log_alpha, logp, batch, settings.target_entropy)
        descend(J_α, "temperature", old_alpha, settings.alpha_lr)
    end
    log_alpha = alpha.params
    check(isfinite.(exp.(log_alpha)), "the temperature is not finite")

    targets = when(is_due(state.target_clock, config.target_interval), params.targets) do
        polyak(params.targets, critics.params, settings.tau)
    end

    new_state = (;
        params = (; actor = actor.params, critics = critics.params, targets, log_alpha),
        optimisers = (; actor = actor.state, critics = critics.state, log_alpha = alpha.state),
        losses = (; actor = actor.loss, alpha = alpha.loss),
        updates = state.updates .+ 1,
        target_clock = state.target_clock .+ 1,
    )
    metrics = (;
        critic_loss = critics.loss,
        actor_loss = actor.loss,
        alpha = α[1],
        alpha_loss = alpha.loss,
    )
    return new_state, metrics
end
