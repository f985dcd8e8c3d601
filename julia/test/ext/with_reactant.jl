"`HOTLOOP_TEST_DEVICE=cuda` runs these on a GPU."
const ON_REACTANT = (; backend = :reactant, device = Symbol(get(ENV, "HOTLOOP_TEST_DEVICE", "cpu")))

@testset "a function, on matrices that aren't square" begin
    mse(w, x, y) = sum(abs2, w' * x .- y) / length(y)
    both(w, x, y) = value_and_gradient(v -> mse(v, x, y), w)
    args = [1.0, 0.0], [1.0 2.0 0.0 0.0; 3.0 4.0 5.0 6.0], zeros(1, 4)
    f = compile(both, args...; ON_REACTANT...)
    @test f(args...) == (1.25, [2.5, 5.5])
    @test occursin("enzyme.autodiff", stablehlo(f))
end

@testset "a loop with every kind of port" begin
    build(step, state; options...) = compile_loop(step, state; options..., ON_REACTANT...)
    test_device_loop(build, 2HotLoop.MOST_STEPS + 3)
end

@testset "the built-in updates match the native engine" begin
    rng = Xoshiro(0)
    (tables, examples), (params, batch, noise) = small_embedding(rng), small_sac(rng)
    embedding(state, _, _) = embedding_update(Adam(0.1), state, examples)
    function sac((agent, rng), _, (batch, settings))
        agent, metrics = sac_update(
            SACConfig(; policy_delay = 2),
            rng,
            agent,
            batch,
            randn(rng, Float64, size(noise)),
            settings,
        )
        return (; agent, rng), metrics
    end
    cases = [
        (embedding, (; tables, optimisers = map(x -> optimiser_state(Adam(0), x), tables)), (;)),
        (sac, (; agent = sac_state(params), rng = CounterRNG(3)), (batch, sac_settings(2))),
    ]
    for (step, start, hyper) in cases
        actual, expected = map((ON_REACTANT, (;))) do options
            state = deepcopy(start)
            outputs = run!(compile_loop(step, state; hyper, options...), state; hyper, steps = 5)
            return map_tree(x -> x isa CounterRNG ? x.words : x, state), outputs
        end
        @test close_values(actual, expected; rtol = 1.0e-8, atol = 1.0e-12)
    end
end

if Sys.which("nvidia-smi") === nothing
    @testset "a GPU that isn't there is an error" begin
        @test_throws "no cuda device" compile(sin, 1.0; backend = :reactant, device = :cuda)
    end
end
