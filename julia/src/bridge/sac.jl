# The SAC programs.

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

layer_spec(T::DataType, inputs::Int, outputs::Int) = (; weight = spec(
    T,
    inputs,
    outputs,
), bias = spec(T, outputs))

function hidden_specs(T::DataType, widths::Vector{Int}, normalised::Bool)::Vector{Any}
    layers = Any[layer_spec(T, widths[i - 1], widths[i]) for i in 2:length(widths)]
    return normalised ?
        Any[(; layer..., scale = layer.bias, shift = layer.bias) for layer in layers] :
        layers
end

function actor_spec(options::Options)
    T, widths = float_type(options), Int[options["obs_dim"]; options["actor_hidden"]]
    head = layer_spec(T, widths[end], options["action_dim"])
    return (; layers = hidden_specs(T, widths, false), mean = head, log_std = head)
end

function param_specs(options::Options)
    T, widths = float_type(options),
        Int[options["obs_dim"] + options["action_dim"]; options["critic_hidden"]]
    critic = (; layers = hidden_specs(T, widths, options["layer_norm"]), value = layer_spec(
        T,
        widths[end],
        1,
    ))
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
    return (; obs_mean = spec(T, n), obs_scale = spec(T, n), obs_limit = spec(
        T,
    ), reward_scale = spec(T), reward_limit = spec(T))
end

scalers(::Nothing) = (;)
function scalers(s::NamedTuple)
    scale_obs(obs) = clamp.((obs .- s.obs_mean) .* s.obs_scale, -s.obs_limit, s.obs_limit)
    scale_reward(reward) = clamp.(reward .* s.reward_scale, -s.reward_limit, s.reward_limit)
    return (; scale_obs, scale_reward)
end

"Of the buffer's columns, `count` are filled, from `oldest` (counting from 0) on."
function sac_update_program(options::Options)::Program
    T, config, n = float_type(options), sac_config(options), options["batch_size"]::Int
    obs_dim, action_dim, capacity = options["obs_dim"]::Int,
        options["action_dim"]::Int,
        options["capacity"]::Int
    state = (; agent = Models.sac_state(param_specs(options)), rng = CounterRNG(0))
    data = (;
        indices = options["given_indices"] ? spec(Int64, n) : nothing,
        noise = options["given_noise"] ? spec(T, action_dim, n, 2) : nothing,
    )
    hyper = (;
        settings = setting_specs(options),
        scaling = scaling_specs(options),
        buffer = spec(T, 2obs_dim + action_dim + 2, capacity),
        oldest = spec(Int64),
        count = spec(Int64),
    )
    program, _ = Tracer.record(state, data, hyper) do (agent, rng), given, (
        settings,
        scaling,
        buffer,
        oldest,
        count,
    )
        # Both are always drawn, so that giving one leaves every other draw as it was.
        indices, noise = rand_index(rng, count, n), randn(rng, T, (action_dim, n, 2))
        columns = Models.around.(
            given.indices === nothing ? indices : given.indices .+ 1,
            oldest,
            capacity,
        )
        batch = Models.replay_batch(
            buffer,
            columns,
            obs_dim,
            settings.gamma;
            n_steps = options["n_steps"],
            scalers(scaling)...,
        )
        agent, metrics = Models.sac_update(
            config,
            rng,
            agent,
            batch,
            something(given.noise, noise),
            settings,
        )
        return (; agent, rng), metrics
    end
    return program
end

function sac_act_program(options::Options)::Program
    T, n = float_type(options), options["size"]::Int
    args = (; actor = actor_spec(options), obs = spec(T, options["obs_dim"], n), rng = CounterRNG(
        0,
    ))
    return record_function(args) do (actor, obs, rng)
        noise = options["deterministic"] ?
            fill(Models.like(obs, 0), options["action_dim"], n) :
            randn(rng, T, (options["action_dim"], n))
        return (; action = first(Models.sample_action(sac_config(options), actor, obs, noise)))
    end
end

"Of `size` transitions the first `count` are used. They come as columns of a replay buffer."
function sac_grad_program(options::Options)::Program
    T, n, obs_dim, action_dim = float_type(options),
        options["size"]::Int,
        options["obs_dim"]::Int,
        options["action_dim"]::Int
    args = (;
        params = param_specs(options),
        settings = setting_specs(options),
        transitions = spec(T, 2obs_dim + action_dim + 2, n),
        noise = spec(T, action_dim, n, 2),
        count = spec(Int64),
        rng = CounterRNG(0),
    )
    return record_function(args) do (params, settings, transitions, noise, count, rng)
        batch = Models.replay_batch(transitions, 1:n, obs_dim, settings.gamma)
        weight = reshape(first_of(n, count), 1, n) .* Models.like(noise, 1 / count)
        return Models.sac_gradients(
            sac_config(options),
            rng,
            params,
            merge(batch, (; weight)),
            noise,
            settings,
        )
    end
end
