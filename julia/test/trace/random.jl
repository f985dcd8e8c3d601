"The Kolmogorov–Smirnov statistic, scaled. A true sample exceeds 1.95 once in a thousand."
function distance(sample, cdf)
    n = length(sample)
    levels = map(cdf, sort(Vector{Float64}(vec(sample))))
    return sqrt(n) * (maximum(abs, levels - collect(0.5:n) / n) + 0.5 / n)
end

normal_cdf(x) = (1 + erf(x / sqrt(2))) / 2

"The correlation of two standard normal samples, in standard errors."
correlation_score(a, b) = abs(dot(a, b)) / sqrt(length(a))

@testset "the bits are SplitMix64's" begin
    # The first outputs of the reference generator from state 0.
    @test [IR.mix(0, i) % UInt64 for i in 0:2] ==
        [0xe220a8397b1dcdaf, 0x6e789e6aa1b965f4, 0x06c45d188009454f]
end

@testset "draws of $T have their distributions and are uncorrelated" for T in FLOATS
    n = 100_000
    draw = compile(rng -> (rand(rng, T, n), randn(rng, T, n), randn(rng, T, n)), CounterRNG(0))
    rng = CounterRNG(1)
    uniform, normal, second = draw(rng)
    @test 0 <= minimum(uniform) && maximum(uniform) < 1
    @test distance(uniform, identity) < 1.95
    @test distance(normal, normal_cdf) < 1.95
    @test abs(count(x -> abs(x) > 3, normal) - 270) < 4sqrt(270)
    for other in (second, circshift(normal, 1), draw(rng)[2], draw(CounterRNG(2))[2])
        @test correlation_score(normal, other) < 4
    end
end

@testset "the extreme bits give finite draws in range" for T in FLOATS, bits in (
        0,
        -1,
        typemax(Int),
        typemin(Int),
    )
    uniform, normal = compiled(
        b -> (HotLoop.Tracer.uniform(T, b), HotLoop.Tracer.normal(T, b)),
        bits,
    )
    @test 0 <= uniform < 1
    @test isfinite(normal)
end

@testset "rand_index covers a count that varies" begin
    draw = compile((rng, count) -> rand_index(rng, count, 70_000), CounterRNG(0), 1)
    @test all(==(1), draw(CounterRNG(1), 1))
    ids = draw(CounterRNG(1), 7)
    @test extrema(ids) == (1, 7)
    @test all(i -> abs(count(==(i), ids) - 10_000) < 400, 1:7)
end

@testset "draws depend on neither calls nor the engine" begin
    draws(rng) = (
        rand(rng, Float32, 3, 2),
        rand(rng, Float64),
        rand_index(rng, 9, 5),
        randn(rng, Float32, 4),
    )
    loop = compile_loop((rng, _, _) -> (rng, draws(rng)), CounterRNG(0))
    together, apart, plain = CounterRNG(7), CounterRNG(7), CounterRNG(7)
    whole_run = run!(loop, together; steps = 6)
    pieces = [run!(loop, apart; steps) for steps in (1, 3, 2)]
    @test same_bits(map((xs...) -> cat(xs...; dims = ndims(xs[1])), pieces...), whole_run)
    expected = map((xs...) -> stack(xs), [draws(plain) for _ in 1:6]...)
    @test same_bits(whole_run[1:3], expected[1:3])
    @test close_values(whole_run[4], expected[4]; rtol = 1.0e-6)
    @test together.words == apart.words == plain.words
end

@testset "rand and randn default to Float64" begin
    f(rng) = (rand(rng), randn(rng), rand(rng, 3), randn(rng, 2, 2), rand(rng, Float32, (2,)))
    @test close_values(compiled(f, CounterRNG(1)), f(CounterRNG(1)))
end

@testset "a step that fails draws nothing" begin
    rng = CounterRNG(1)
    f = compile((rng, ok) -> (check(ok, "refused"); rand(rng, Float64)), rng, true)
    @test_throws CheckError f(rng, false)
    @test f(rng, true) == rand(CounterRNG(1), Float64)
end
