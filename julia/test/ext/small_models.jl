# Small instances of the built-in models, in Float64.

function small_embedding(rng)
    tables = (; center = randn(rng, 3, 5), context = randn(rng, 3, 6))
    return tables,
        (; center_ids = [1, 5, 1, 2], context_ids = [6, 6, 2, 3], labels = [1.0, 0.0, 0.0, 1.0])
end

function small_sac(rng)
    layer(inputs, outputs) = (; weight = randn(rng, inputs, outputs) ./ 2, bias = randn(
        rng,
        outputs,
    ) ./
        2)
    critics() = [(; layers = [layer(5, 4)], value = layer(4, 1)) for _ in 1:2]
    actor = (; layers = [layer(3, 4)], mean = layer(4, 2), log_std = layer(4, 2))
    batch = (;
        obs = randn(rng, 3, 6),
        action = tanh.(randn(rng, 2, 6)),
        reward = randn(rng, 1, 6),
        next_obs = randn(rng, 3, 6),
        discount = fill(0.99, 1, 6),
        weight = fill(1 / 6, 1, 6),
    )
    params = (; actor, critics = critics(), targets = critics(), log_alpha = [-0.5])
    return params, batch, randn(rng, 2, 6, 2)
end
