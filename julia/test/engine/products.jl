const PRODUCT_SIZES = [
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    10,
    11,
    12,
    13,
    16,
    17,
    24,
    25,
    31,
    32,
    33,
    48,
    63,
    64,
    65,
    97,
]

"An array, and the function that makes a `(rows, columns)` matrix of it."
function stored_matrix(rng, T, rows, columns)
    layout = rand(rng, 1:6)
    layout <= 2 && return whole(rng, T, rows, columns), identity
    layout <= 4 && return whole(rng, T, columns, rows), permutedims
    layout == 5 && return whole(rng, T, rows + 3, columns + 1), x -> x[3:1:(end - 1), 2:1:end]
    return whole(rng, T, 2rows, columns), x -> x[end:-2:1, end:-1:1]
end

const EPILOGUES = Any[
    (c, extra) -> c,
    (c, extra) -> permutedims(c),
    (c, extra) -> c .+ extra,
    (c, extra) -> relu.(c .+ extra[:, 1:1]),
    (c, extra) -> relu.(c),
    (c, extra) -> gated.(extra, c),
    (c, extra) -> gated.(extra[:, 1:1], c .+ extra),
    (c, extra) -> c[end:-2:1, 1:2:end],
]

function product_is_exact(rng, T, m, k, n; density = 1, options...)
    stored = Any[stored_matrix(rng, T, dims...) for dims in ((m, k), (k, n), (m, n))]
    arrays, finish = Any[array for (array, _) in stored], rand(rng, EPILOGUES)
    arrays[2] .*= rand(rng, size(arrays[2])...) .< density
    right = density < 1 ? x -> relu.(x) : identity
    f(xs) = finish(stored[1][2](xs[1]) * stored[2][2](right(xs[2])), stored[3][2](xs[3]))
    return same_values(compiled(f, arrays; options...), f(arrays))
end

function tiled_kernels(loop)
    kernels = [call.kernel for lane in loop.plan.lanes for job in lane for call in job.calls]
    return filter(kernel -> kernel isa Engine.TiledProduct, kernels)
end

@testset "$T at width $width" for T in FLOATS, width in WIDTHS
    rng = Xoshiro(width)
    @testset "$m × $k × $n" for (m, k, n) in eachcol(rand(rng, PRODUCT_SIZES, 3, 150EFFORT))
        @test product_is_exact(rng, T, m, k, n; width, threads = 1)
    end
    @testset "$m × $k × $n" for m in (1, 5, 70), k in (319, 320, 321, 1100), n in (1, 3, 50)
        @test product_is_exact(rng, T, m, k, n; width, threads = 3)
    end
    @testset "batches of $batch" for batch in (1, 2, 7), (m, k, n) in eachcol(rand(
            rng,
            PRODUCT_SIZES,
            3,
            5,
        ))
        f(a, b, c) = relu.(batched_product(permutedims(a, (2, 1, 3)), b) .+ c)
        args = whole(rng, T, k, m, batch), whole(rng, T, k, n, batch), whole(rng, T, m, 1, batch)
        @test same_values(compiled(f, args...; width, threads = 3), f(args...))
    end
    @testset "NaN stays in its row and column" for (m, k, n) in (
            (3, 37, 2),
            (19, 5, 13),
            (1, 9, 21),
        )
        a, b = whole(rng, T, m, k), whole(rng, T, k, n)
        a[end, 1], b[1, end] = NaN, NaN
        @test isnan.(compiled((a, b) -> relu.(a * b), a, b; width)) == isnan.(a * b)
    end
end

function test_skipping(T, width)
    rng, lanes = Xoshiro(width), Engine.lanes_of(T, width)
    depths, widths = [16, 17, 31, 32, 33, 63, 64, 65, 97, 130, 515], [16, 17, 23, 40, 100, 520]
    @testset "$m rows" for m in (3lanes + 1):(lanes ÷ 2 + 1):(26lanes)
        k, n, density = rand(rng, depths), rand(rng, widths), rand(rng, [0, 0.2, 0.6, 0.99])
        @test product_is_exact(rng, T, m, k, n; density, width, threads = rand(rng, 1:3))
    end
    tall = Engine.processor().loads_keep_pace ? (4, 9) : (7, 15)
    width == 16 || (tall = (7, 9))
    @testset "$vectors vectors of $name columns" for vectors in tall, (name, layout) in (
            "dense" => identity,
            "strided" => permutedims,
        )
        f(a, b) = a * layout(relu.(b))
        a, b = randn(rng, T, vectors * lanes - 1, 70), relu.(randn(rng, T, 70, 41))
        product = compile(f, a, layout(b); width, threads = 1)
        @test only(tiled_kernels(product.loop)).zeros === Engine.MANY
        @testset "zero times $bad is NaN" for bad in (Inf, -Inf, NaN), k in (1, 64, 70)
            spoilt, terms = copy(a), copy(b)
            spoilt[rand(rng, [1, end]), k], terms[5, 7] = bad, bad
            expected = [sum(x .* y) for x in eachrow(spoilt), y in eachcol(relu.(terms))]
            @test isnan.(product(spoilt, layout(terms))) == isnan.(expected)
        end
    end
end

function test_rounding_at_any_thread_count(width)
    rng = Xoshiro(width)
    @testset "$m × $k × $n" for (m, k, n) in ((130, 700, 67), (120, 300, 411), (400, 130, 390))
        a, b = randn(rng, Float32, m, k), randn(rng, Float32, k, n)
        f(a, b) = a * relu.(b), a * relu.(b')', (a * relu.(b)) * relu.(b)'
        alone = compiled(f, a, b; width, threads = 1)
        @test alone[1] ≈ Float64.(a) * relu.(b) rtol = 1.0e-5
        @test all(threads -> compiled(f, a, b; width, threads) == alone, (2, 3, 16))
    end
end

function assuming(action, processor)
    Engine.ASSUMED_PROCESSOR[] = processor
    try
        return action()
    finally
        Engine.ASSUMED_PROCESSOR[] = nothing
    end
end

function on_each_processor(test, width)
    kinds = [(32, true), (48, true), (48, false)]
    @testset "$kib KiB, $keeps_pace" for (kib, keeps_pace) in (width == 16 ? kinds : kinds[1:1])
        assuming(test, Engine.Processor(1024kib, keeps_pace))
    end
end

@testset "zeros are skipped, in $T at width $width" for T in FLOATS, width in WIDTHS
    on_each_processor(() -> test_skipping(T, width), width)
end

@testset "skipping rounds alike at any thread count, at width $width" for width in WIDTHS
    on_each_processor(() -> test_rounding_at_any_thread_count(width), width)
end

@testset "each step's data decides whether its zeros are skipped, at width $width" for width in WIDTHS
    rng = Xoshiro(width)
    weights, xs = randn(rng, Float32, 120, 300), randn(rng, Float32, 300, 151, 3)
    xs[:, :, 2] .*= rand(rng, 300, 151) .< 0.2
    xs[:, 1:70, 3] .= 0
    results = map((1, 3)) do threads
        options = (; data = xs, hyper = weights)
        # Where loads are slow, a product of this height isn't worth skipping in.
        loop = assuming(Engine.Processor(48 * 1024, true)) do
            compile_loop((_, x, w) -> ((;), w * x), (;); options..., threads, width)
        end
        @test all(kernel -> kernel.zeros === Engine.SAMPLED, tiled_kernels(loop))
        return run!(loop, (;); options...)
    end
    @test results[1] ≈ stack(x -> Float64.(weights) * x, eachslice(xs; dims = 3)) rtol = 1.0e-5
    @test results[1] == results[2]
end

test_like_julia(
    [
        "matrix times vector" => (a, x) -> a * x,
        "row times matrix" => (a, x) -> x' * a,
        "row times vector" => (a, x) -> x' * x,
        "outer product" => (a, x) -> x * x',
        "three factors" => (a, x) -> (a * a' * x, x' * a * x, 2 * a * a),
        "dot" => (a, x) -> (dot(x, x), dot(a, a), dot([1.0, 2, 3], x)),
        "constant factors" => (a, x) -> ([1.0 2 3] * a, a * [1.0, 2, 3], [1.0, 2, 3]' * a),
        "mixed types" => (a, x) -> (Float32.(a) * x, a * (x .> 0)),
    ],
    whole(Xoshiro(1), Float64, 3, 3),
    [1.0, -2, 3],
)

@testset "threads that share a large product give exact results at width $width" for width in WIDTHS
    rng = Xoshiro(width)
    @testset "$m × $k × $n" for (m, k, n) in (
            (277, 330, 101),
            (256, 96, 250),
            (200, 40, 700),
            (7, 900, 610),
            (530, 500, 37),
        ), density in (1, 0.3)
        @test product_is_exact(rng, Float32, m, k, n; density, width, threads = 3)
    end
end

@testset "threads divide $m outputs of a wide layer on per-step data" for m in (4, 5, 10, 13)
    rng = Xoshiro(m)
    weights, xs = whole(rng, Float32, 3001, m), rand(rng, Float32[-1, 0, 1], 3001, 27, 3)
    bias = whole(rng, Float32, m)
    outputs(x) = relu.(weights' * x .+ bias)
    step(_, x, (w, b)) = (;), (relu.(w' * x .+ b), x * (w' * x .+ b .> 0)')
    loop = compile_loop(step, (;); data = xs, hyper = (weights, bias), threads = 3, width = 8)
    calls = [call for lane in loop.plan.lanes for job in lane for call in job.calls]
    @test any(x -> x.kernel isa Engine.DotProduct && x.kernel.row_unit == 1 && x.from > 0, calls)
    ys, sums = run!(loop, (;); data = xs, hyper = (weights, bias))
    @test ys == stack(outputs, eachslice(xs; dims = 3))
    @test sums == stack(x -> x * (outputs(x) .> 0)', eachslice(xs; dims = 3))
end

@testset "long calls come in pieces, and each piece is done once" for right in (identity, relu)
    a, start = rand(Xoshiro(5), Float32[-1, 1], 300, 300), zeros(Float32, 300, 300)
    loop = compile_loop((c, _, a) -> (c .+ a * right.(a), nothing), start; hyper = a, threads = 2)
    @test any(call.pieces > 1 for lane in loop.plan.lanes for job in lane for call in job.calls)
    run!(loop, start; hyper = a, steps = 300)
    @test start == 300 * a * right.(a)
end

@testset "Adam's step is one loop, and right at every length, at width $width" for width in WIDTHS
    @testset "$n elements" for n in (2, 7, 8, 33, 513, 1030)
        rng, adam = Xoshiro(n), Adam(0.1)
        x, grads = randn(rng, Float32, n), randn(rng, Float32, n, 3)
        step((x, memory), g, _) = optimise(adam, x, g, memory), nothing
        state = (copy(x), optimiser_state(adam, x))
        loop = compile_loop(step, state; data = grads, width, threads = 1)
        run!(loop, state; data = grads)
        m = v = zeros(n)
        for (t, g) in enumerate(eachcol(grads))
            m, v = 0.9m + 0.1g, 0.999v + 0.001g.^2
            x = x - 0.1m / (1 - 0.9^t) ./ (sqrt.(v / (1 - 0.999^t)) .+ 1.0e-8)
        end
        @test maximum(abs, state[1] - x) < 1.0e-5
        maps = [
            call.kernel
            for job in loop.plan.lanes[1]
            for call in job.calls
            if call.kernel isa Engine.Map
        ]
        @test any(word.slot == Engine.MOMENT_STEP for map in maps for word in map.words)
    end
end
