by_enzyme(f, x) = gradient(f, x; backend = :enzyme)

"The gradient of `f` by central differences, for a tree of arrays."
function differences(f, x)
    return map_tree(x) do leaf
        map(eachindex(IndexCartesian(), leaf)) do i
            middle = leaf[i]
            high, low = map((middle + 1.0e-6, middle - 1.0e-6, middle)) do value
                leaf[i] = value
                f(x)
            end
            (high - low) / 2.0e-6
        end
    end
end

@testset "it takes code that can't be traced" begin
    @test gradient(x -> x > 0 ? x^2 : -x, 3.0) == 6
end

@testset "the gradient has the structure of the argument" begin
    x = Float32[1, 2]
    value, grads = value_and_gradient((; a = x, b = (x, 3.0f0)); backend = :enzyme) do (a, b)
        sum(a .* b[1] .* b[1]) * b[2], :kept
    end
    @test value == (27, :kept)
    @test same_values(grads, (; a = Float32[3, 12], b = (Float32[6, 24], 9.0f0)))
end

@testset "stop_gradient and check hold" begin
    @test by_enzyme(x -> sum(x .* stop_gradient(x)), [2.0, 3.0]) == [2, 3]
    @test by_enzyme(x -> x * stop_gradient(x^2), 3.0) == 9
    @test_throws CheckError by_enzyme(x -> (check(x > 0, "x is not positive"); x^2), -1.0)
end

@testset "a generator is drawn from once" begin
    rng, twin = CounterRNG(1), CounterRNG(1)
    @test by_enzyme(x -> sum(x .* randn(rng, Float64, 3)), ones(3)) == randn(twin, Float64, 3)
    @test rng.words == twin.words
end

@testset "gradients nest only when traced" begin
    curvature(x) = gradient(a -> gradient(b -> b^3, a), x)
    @test compiled(curvature, 2.0) == curvature(2.0) == 12
    @test_throws "nested" by_enzyme(a -> gradient(b -> b^3, a), 2.0)
end

@testset "the built-in losses match finite differences" begin
    rng, config = Xoshiro(0), SACConfig()
    (tables, examples), (params, batch, noise) = small_embedding(rng), small_sac(rng)
    losses = [
        tables => t -> embedding_loss(t.center, t.context, examples...),
        params.critics => q -> critic_loss(config, nothing, q, batch, batch.reward),
        params.actor =>
            p -> actor_loss(config, nothing, p, params.critics, batch, noise[:, :, 1], [0.3]),
    ]
    for (x, loss) in losses
        value, grads = value_and_gradient(loss, x; backend = :enzyme)
        @test value ≈ loss(x)
        @test close_values(grads, differences(loss, x); rtol = 1.0e-6, atol = 1.0e-8)
    end
end
