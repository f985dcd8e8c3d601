# The recipes for SAC: updates on a replay buffer, actions, and the gradients of a given batch.

const ACTIVATIONS = Dict{String, Function}(
    "relu" => Models.relu,
    "tanh" => tanh,
    "elu" => Models.elu,
    "silu" => Models.silu,
    "gelu" => Models.gelu,
)

function sac_config(options::Options)::Models.SACConfig
    return Models.SACConfig(
        ACTIVATIONS[options["activation"]],
        get(options, "dropout", 0.0),
        get(options, "target_critics", nothing),
        get(options, "mean_q", false),
        get(options, "policy_delay", 1),
        get(options, "target_interval", 1),
        get(options, "learn_alpha", true),
    )
end

function layer_spec(T::DataType, inputs::Int, outputs::Int)
    return (; weight = spec(T, inputs, outputs), bias = spec(T, outputs))
end

function hidden_specs(T::DataType, widths::Vector{Int}, normalised::Bool)::Vector{Any}
    layers = Any[layer_spec(T, widths[i - 1], widths[i]) for i in 2:length(widths)]
    normalised || return layers
    return Any[(; layer..., scale = layer.bias, shift = layer.bias) for layer in layers]
end

function actor_spec(options::Options)
    T, widths = float_type(options), Int[options["obs_dim"]; options["actor_hidden"]]
    head = layer_spec(T, widths[end], options["action_dim"])
    return (; layers = hidden_specs(T, widths, false), mean = head, log_std = head)
end

function critic_spec(options::Options)
    T, inputs = float_type(options), options["obs_dim"] + options["action_dim"]
    widths = Int[inputs; options["critic_hidden"]]
    layers = hidden_specs(T, widths, options["layer_norm"])
    return (; layers, value = layer_spec(T, widths[end], 1))
end

function param_specs(options::Options)
    T, critic = float_type(options), critic_spec(options)
    critics = Any[critic for _ in 1:options["n_critics"]]
    return (; actor = actor_spec(options), critics, targets = critics, log_alpha = spec(T, 1))
end

function setting_specs(options::Options)
    number = spec(Float64)
    optional(name::String) = get(options, name, false) ? number : nothing
    settings = map(_ -> number, Models.sac_settings(1))
    return merge(settings, (; weight_decay = optional("decays"), max_grad_norm = optional("clips")))
end

"Observations and rewards are stored raw, and may be normalised as they are sampled."
function scaling_specs(options::Options)
    T, n = float_type(options), options["obs_dim"]::Int
    options["normalises"] || return nothing
    obs = (; obs_mean = spec(T, n), obs_scale = spec(T, n), obs_limit = spec(T))
    return (; obs..., reward_scale = spec(T), reward_limit = spec(T))
end

"`count` transitions as the columns of a replay buffer, whose layout `models/replay.jl` describes."
function transitions_spec(options::Options, count::Int)::ArraySpec
    rows = 2 * options["obs_dim"] + options["action_dim"] + 2
    return spec(float_type(options), rows, count)
end

scalers(::Nothing) = (;)
function scalers(s::NamedTuple)
    scale_obs(obs) = clamp.((obs .- s.obs_mean) .* s.obs_scale, -s.obs_limit, s.obs_limit)
    scale_reward(reward) = clamp.(reward .* s.reward_scale, -s.reward_limit, s.reward_limit)
    return (; scale_obs, scale_reward)
end

"""
Updates on sampled batches. The buffer holds `count` transitions, from column `oldest` (from 0) on.
"""
function sac_update_program(options::Options)::Program
    T, config, n = float_type(options), sac_config(options), options["batch_size"]::Int
    obs_dim, action_dim = options["obs_dim"]::Int, options["action_dim"]::Int
    capacity, n_steps = options["capacity"]::Int, options["n_steps"]::Int
    state = (; agent = Models.sac_state(param_specs(options)), rng = CounterRNG(0))
    data = (;
        indices = options["given_indices"] ? spec(Int64, n) : nothing,
        noise = options["given_noise"] ? spec(T, action_dim, n, 2) : nothing,
    )
    hyper = (;
        settings = setting_specs(options),
        scaling = scaling_specs(options),
        buffer = transitions_spec(options, capacity),
        oldest = spec(Int64),
        count = spec(Int64),
    )
    function step((agent, rng), given, (settings, scaling, buffer, oldest, count))
        # Both are always drawn, so that giving one leaves every other draw as it was.
        indices, noise = rand_index(rng, count, n), randn(rng, T, (action_dim, n, 2))
        given.indices === nothing || (indices = given.indices .+ 1)
        given.noise === nothing || (noise = given.noise)

        columns, γ = Models.ring_column.(indices, oldest, capacity), settings.gamma
        batch = Models.replay_batch(buffer, columns, obs_dim, γ; n_steps, scalers(scaling)...)
        agent, metrics = Models.sac_update(config, rng, agent, batch, noise, settings)
        return (; agent, rng), metrics
    end
    program, _ = Tracer.record(step, state, data, hyper)
    return program
end

"The actions for `size` observations. A deterministic action is the one with zero noise."
function sac_act_program(options::Options)::Program
    T, config, n = float_type(options), sac_config(options), options["size"]::Int
    obs_spec, dims = spec(T, options["obs_dim"], n), (options["action_dim"]::Int, n)
    args = (; actor = actor_spec(options), obs = obs_spec, rng = CounterRNG(0))
    return record_function(args) do (actor, obs, rng)
        noise = options["deterministic"] ? fill(Models.like(obs, 0), dims...) : randn(rng, T, dims)
        action, _ = Models.sample_action(config, actor, obs, noise)
        return (; action)
    end
end

"The losses and gradients of a batch with room for `size` transitions. The first `count` are used."
function sac_grad_program(options::Options)::Program
    T, config, n = float_type(options), sac_config(options), options["size"]::Int
    args = (;
        params = param_specs(options),
        settings = setting_specs(options),
        transitions = transitions_spec(options, n),
        noise = spec(T, options["action_dim"], n, 2),
        count = spec(Int64),
        rng = CounterRNG(0),
    )
    return record_function(args) do (params, settings, transitions, noise, count, rng)
        batch = Models.replay_batch(transitions, 1:n, options["obs_dim"], settings.gamma)
        weight = reshape(padding_mask(n, count), 1, n) .* Models.like(noise, 1 / count)
        return Models.sac_gradients(config, rng, params, merge(batch, (; weight)), noise, settings)
    end
end
