@testset "random graphs equal plain Julia" begin
    @testset "seed $seed" for seed in 1:(240EFFORT)
        g = RandomGraph(seed, FLOATS[mod1(seed, 2)], SMALL_SIZES, EXACT, 1 + seed % 20)
        inputs, wanted = g.values[inputs_of(g)], outputs_of(g)
        width = WIDTHS[mod1(seed, end)]
        @test same_values(compiled(xs -> evaluate(g, xs, wanted), inputs; width), g.values[wanted])
    end
end

@testset "large graphs give the same bits on any number of threads" begin
    lanes, divided = Set{Int}(), 0
    @testset "seed $seed" for seed in 1:(36EFFORT)
        g = RandomGraph(seed, FLOATS[mod1(seed, 2)], LARGE_SIZES, EXACT, 1 + seed % 17)
        inputs, wanted = g.values[inputs_of(g)], outputs_of(g)
        width, rounded = WIDTHS[mod1(seed, end)], fractional(g.rng, inputs)
        fs = [compile(xs -> evaluate(g, xs, wanted), inputs; width, threads) for threads in 1:3]
        for f in fs
            @test same_values(f(inputs), g.values[wanted])
            push!(lanes, length(f.loop.plan.lanes))
            divided += has_divided_work(f.loop)
        end
        @test same_bits(fs[2](rounded), fs[1](rounded))
        @test same_bits(fs[3](rounded), fs[1](rounded))
    end
    @test lanes == Set(1:3)
    @test divided >= 20
end
