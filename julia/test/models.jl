"The parameters after a step for each gradient: on ordinary arrays, then compiled."
function both_ways(o, start, grads)
    step((x, state), g, _) = optimise(o, x, g, state), nothing
    plain = foldl(
        (s, g) -> step(s, [g], nothing)[1],
        grads;
        init = ([start], optimiser_state(o, [start])),
    )
    state = ([start], optimiser_state(o, [start]))
    run!(compile_loop(step, state; data = permutedims(grads)), state; data = permutedims(grads))
    return [only(plain[1]), only(state[1])]
end

@testset "optimisers match cases worked on paper" begin
    cases = [
        SGD(0.1) => 1 - 0.3 + 0.4,
        # The velocities are 3 and -2.5, or with dampening 3 and -0.5.
        SGD(0.1; momentum = 0.5) => 1 - 0.3 + 0.25,
        SGD(0.1; momentum = 0.5, dampening = 0.5) => 1 - 0.3 + 0.05,
        SGD(0.1; momentum = 0.5, nesterov = true) => 1 - 0.45 + 0.525,
        Penalised(SGD(0.1), 2) => 0.5 - 0.1 * (-4 + 1),
        RMSprop(0.1; α = 0.75, ϵ = 0) => 1 - 0.1 * 3 / 1.5 + 0.1 * 4 / sqrt(5.6875),
        Adagrad(0.1; ϵ = 0, lr_decay = 1) => 1 - 0.1 * 3 / 3 + 0.05 * 4 / 5,
        Adagrad(0.1; ϵ = 0) => 1 - 0.1 * 3 / 3 + 0.1 * 4 / 5,
        Adagrad(0.1; ϵ = 1) => 1 - 0.1 * 3 / 4 + 0.1 * 4 / 6,
        # The corrected moments are 3 and 9, then -1.25 / 0.75 and 10.25 / 0.75.
        Adam(0.1; β1 = 0.5, β2 = 0.5, ϵ = 1) =>
            1 - 0.1 * 3 / 4 + 0.1 * (5 / 3) / (sqrt(41 / 3) + 1),
        Adam(0.1; β1 = 0, β2 = 0, ϵ = 0, weight_decay = 2) => (0.8 - 0.1) * 0.8 + 0.1,
        Adam(0.1) =>
            1 - 0.3 / (3 + 1.0e-8) + 0.1 * (0.13 / 0.19) / (sqrt(0.024991 / 0.001999) + 1.0e-8),
    ]
    for (o, expected) in cases
        @test both_ways(o, 1.0, [3.0, -4.0]) ≈ [expected, expected] rtol = 1.0e-12
    end
    for call in (compiled, (f, args...) -> f(args...))
        @test call(polyak, (; w = [4.0f0]), (; w = [8.0f0]), 0.25) == (; w = [5])
        @test close_values(call(clip_norm, ([3.0], [4.0]), 1.0), ([0.6], [0.8]); rtol = 1.0e-6)
        @test call(clip_norm, ([3.0], [4.0]), 6.0) == ([3], [4])
    end
end

@testset "$(typeof(o)) on columns is its dense step on those columns" for o in (
        SGD(0.1),
        SGD(0.1; momentum = 0.9),
        Adagrad(0.1),
        Adam(0.1),
    )
    rng = Xoshiro(1)
    table, ids, grads = randn(rng, 3, 6), [5, 2, 5, 5], randn(rng, 3, 4)
    expected, touched = copy(table), table[:, [2, 5]]
    summed = [grads[:, 2] grads[:, 1] + grads[:, 3] + grads[:, 4]]
    expected[:, [2, 5]] = optimise(o, touched, summed, optimiser_state(o, touched))[1]
    f(args...) = optimise_columns(o, args...)[1]
    args = table, ids, grads, optimiser_state(o, table)
    @test f(args...) ≈ expected rtol = 1.0e-12
    @test compiled(f, args...) ≈ expected rtol = 1.0e-12
end

@testset "layers match known values" begin
    @test gelu(1.0) ≈ 0.8413447460685429
    @test silu(1.0) ≈ 1 / (1 + exp(-1))
    @test elu(-1.0) ≈ exp(-1) - 1
    @test softplus.([-1000.0, 0, 1000]) == [0, log(2), 1000]
    @test dense((; weight = [1 2; 3 4; 5 6], bias = [10, 20]), [1, 0, 1]) == [16, 28]
    @test layer_norm([1.0, 3], 2, 1) ≈ 1 .+ [-2, 2] ./ sqrt(1 + 1.0e-5)
    dropped = compiled(rng -> dropout(rng, ones(10_000), 0.2), CounterRNG(1))
    @test sort(unique(dropped)) == [0, 1.25]
    @test abs(count(iszero, dropped) - 2000) < 160
end

@testset "an embedding step follows the logistic gradient" begin
    rng, o = Xoshiro(1), SGD(0.1)
    tables = (; center = randn(rng, 3, 5), context = randn(rng, 3, 5))
    pairs = (; center_ids = [1, 4, 1], context_ids = [2, 2, 5], labels = [1.0, 0, 0])
    expected, total = deepcopy(tables), 0.0
    for (i, j, label) in zip(pairs...)
        p = 1 / (1 + exp(-dot(tables.center[:, i], tables.context[:, j])))
        total -= log(label == 1 ? p : 1 - p)
        expected.center[:, i] -= 0.1 * (p - label) * tables.context[:, j]
        expected.context[:, j] -= 0.1 * (p - label) * tables.center[:, i]
    end
    state = (; tables, optimisers = map(table -> optimiser_state(o, table), tables))
    f(state, pairs) = embedding_update(o, state, pairs)
    @test embedding_loss(tables..., pairs...) ≈ total / 3
    for (new, loss) in (f(state, pairs), compiled(f, state, pairs))
        @test loss ≈ total / 3
        @test close_values(new.tables, expected)
    end
end

function small_sac(rng; normalised = false)
    layer(m, n) = (; weight = randn(rng, m, n) / 2, bias = randn(rng, n) / 2)
    hidden(m, n) = normalised ? (; layer(m, n)..., scale = ones(n), shift = zeros(n)) : layer(m, n)
    critics() = [(; layers = [hidden(5, 6)], value = layer(6, 1)) for _ in 1:3]
    actor = (; layers = [layer(3, 6)], mean = layer(6, 2), log_std = layer(6, 2))
    params = (; actor, critics = critics(), targets = critics(), log_alpha = [-0.5])
    batch = (;
        obs = randn(rng, 3, 4),
        action = tanh.(randn(rng, 2, 4)),
        reward = randn(rng, 1, 4),
        next_obs = randn(rng, 3, 4),
        discount = [0.99 0 0.99 0.99],
        weight = 0.25,
    )
    return params, batch, randn(rng, 2, 4, 2)
end

@testset "SAC's losses on ordinary arrays equal the compiled ones" begin
    variants = SACConfig(), SACConfig(; activation = tanh, dropout = 0.2, mean_q = true)
    for config in variants
        params, batch, noise = small_sac(Xoshiro(1); normalised = config.dropout > 0)
        function losses(rng, params, batch, noise)
            target = soft_target(
                config,
                rng,
                params.actor,
                params.targets,
                batch,
                noise[:, :, 2],
                0.3,
            )
            critic = critic_loss(config, rng, params.critics, batch, target)
            return target,
                critic,
                actor_loss(config, rng, params.actor, params.critics, batch, noise[:, :, 1], 0.3)
        end
        @test close_values(
            compiled(losses, CounterRNG(1), params, batch, noise),
            losses(CounterRNG(1), params, batch, noise),
        )
    end
end

@testset "SAC's update on ordinary arrays equals the compiled loop" begin
    config, settings = SACConfig(; policy_delay = 2, target_interval = 3),
        sac_settings(2; max_grad_norm = 1.0)
    params, batch, noise = small_sac(Xoshiro(1))
    step(state, _, hyper) = sac_update(config, nothing, state, hyper...)
    plain, state, hyper = sac_state(params), sac_state(deepcopy(params)), (batch, noise, settings)
    metrics = run!(compile_loop(step, state; hyper), state; hyper, steps = 4)
    for t in 1:4
        plain, expected = step(plain, nothing, hyper)
        @test close_values(map(x -> x[t], metrics), expected; rtol = 1.0e-9)
    end
    @test close_values(state, plain; rtol = 1.0e-9)
    @test map(o -> o.steps[], state.optimisers) == (; actor = 2, critics = 4, log_alpha = 2)
end

@testset "an n-step return stops where its episode does" begin
    # One episode runs 4 → 1 → 2 and terminates. Column 3 was cut short.
    buffer = [1 2 3 4; 0 0 0 0; 10 20 30 40; 1 2 4 8; 1 -1 0 1.0]
    f(buffer, columns) = replay_batch(buffer, columns, 1, 0.5; n_steps = 2)
    for batch in (f(buffer, [1, 2, 3, 4]), compiled(f, buffer, [1, 2, 3, 4]))
        @test batch.reward == [2 2 4 8.5]
        @test batch.next_obs == [20 20 30 10]
        @test batch.discount == [0 0 0.5 0.25]
    end
end
