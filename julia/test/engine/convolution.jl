"A convolution of random shapes and settings, as a function of its two arrays."
function random_convolution(rng, T)
    rank, groups, images = rand(rng, 1:3), rand(rng, [1, 1, 2, 3]), rand(rng, [1, 2, 3, 8, 32])
    longest = [40, 11, 4][rank]
    pick(choices, unused) = [axis <= rank ? rand(rng, choices) : unused for axis in 1:3]
    is_gradient = rand(rng) < 0.4
    taps, outputs = pick(1:3, 1), pick(1:longest, 1)
    is_gradient && ((taps, outputs) = (outputs, taps))
    spacing = is_gradient ? [1, 1, 1] : pick([1, 1, 2, 3], 1)
    settings = [outputs, pick([1, 1, 2, 3], 1), pick([1, 1, 2], 1), pick(-1:3, 0), spacing]
    inputs, channels = rand(rng, 1:3), rand(rng, 1:9)
    is_gradient && ((images, inputs) = (inputs, images))
    graph = IR.Graph()
    x = IR.input(graph, T, [pick(1:longest, 1); inputs; groups; images])
    w = IR.input(graph, T, [taps; inputs; channels; groups])
    attrs = [each[axis] for axis in 1:3 for each in settings]
    return Example(:convolution, 0, T, x, IR.Body([x, w], [IR.convolution(x, w, attrs)]))
end

@testset "a convolution equals the sum that defines it: seed $seed" for seed in 1:(150EFFORT)
    rng = Xoshiro(seed)
    e = random_convolution(rng, seed % 5 == 0 ? Float64 : Float32)
    # Each width compiles kernels of its own, so Float64 takes only this machine's.
    width = e.type === Float64 ? Engine.native_width() : WIDTHS[mod1(seed, end)]
    inputs = example_inputs(e, rng)
    actual = compiled(xs -> traced_results(e, xs), inputs; width, threads = 1 + seed % 3)
    @test same_values(actual, IR.interpret(e.body, inputs))
end

@testset "layers give values worked on paper" begin
    x = reshape(Float64.(1:16), 4, 4, 1, 1)
    edge = reshape([1.0, -1, 0, 0], 2, 2, 1, 1)
    for run in (compiled, (f, x) -> f(x))
        @test run(x -> HotLoop.convolution(x, edge; stride = 2), x)[:] == [-1, -1, -1, -1]
        @test run(x -> HotLoop.max_pool(x, 2), x)[:] == [6, 8, 14, 16]
        @test run(x -> HotLoop.max_pool(-x, (3, 4); pad = (1, 0)), x)[:] == [-1, -3]
        @test run(x -> HotLoop.mean_pool(x, 2), x)[:] == [3.5, 5.5, 11.5, 13.5]
    end
    @test_throws DimensionMismatch HotLoop.convolution(x, ones(2, 2, 3, 1))
    @test_throws DimensionMismatch HotLoop.convolution(x, ones(2, 1, 1))
    @test_throws DimensionMismatch HotLoop.max_pool(x, 5)
    test_refused(() -> HotLoop.max_pool(x, 2; pad = 2), "at most half")
    test_refused(() -> HotLoop.max_pool(x, 2; stride = 0), "stride is 0")
end

@testset "Enzyme's gradients of layers agree with finite differences, and use their kernels" begin
    rng = Xoshiro(2)
    function network((x, a, b); options...)
        hidden = HotLoop.max_pool(tanh.(HotLoop.convolution(x, a; options...)), 2; pad = 1)
        return weighted_total([HotLoop.mean_pool(HotLoop.convolution(hidden, b; pad = 1), 2)])
    end
    arrays(inputs) = Any[
        randn(rng, 9, 8, 4, 3),
        randn(rng, 3, 2, inputs, 4),
        randn(rng, 2, 2, 4, 2),
    ]
    test_gradients([
        "strided" => (xs -> network(xs; stride = (2, 3), pad = (1, 0)), arrays(4)),
        "grouped and dilated" => (xs -> network(xs; groups = 2, dilation = 2), arrays(2)),
        "depthwise" => (xs -> network(xs; groups = 4, stride = 2, pad = 3), arrays(1)),
    ])
    kernels = [call.kernel for call in parts(compile(xs -> gradient(network, xs), arrays(4)).loop)]
    for kind in (Engine.Convolution, Engine.Correlation, Engine.WindowMaximum, Engine.Unpool)
        @test any(kernel -> kernel isa kind, kernels)
    end
    @test !any(kernel -> kernel isa Union{Engine.Gather, Engine.Scatter}, kernels)
end
