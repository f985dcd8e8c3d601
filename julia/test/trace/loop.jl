using HotLoop: counted_loop

@testset "a counted loop gives the sums worked on paper" begin
    running(xs) = counted_loop((sum, x) -> (sum + x, sum + x), 3, 0.0, xs)
    @test running([1.0, 2, 3]) == compiled(running, [1.0, 2, 3]) == (6, [1, 3, 6])
    # The slope of x^5 at 2 is 80, and its curvature 160.
    power(x) = counted_loop((y, _) -> (y * x, nothing), 5, 1.0)[1]
    @test gradient(power, 2.0) == 80
    @test gradient(x -> gradient(power, x), 2.0) == 160
    # A zero factor, and a tie, in a carried value.
    last_of(f) = x -> counted_loop((h, _) -> (h, f(h)), 2, x)[2][2]
    @test gradient(last_of(prod), [2.0, 0, 3]) == [0, 6, 0]
    @test gradient(last_of(maximum), [2.0, 1, 2]) == [0.5, 0, 0.5]
end

function swapping(w, xs)
    return counted_loop(((a, b), x) -> ((b .* x, a .+ w[:, 1]), a), 5, (w[:, 2], w[:, 3]), xs)
end

function nested(w, xs)
    return counted_loop(5, w[:, 1], xs) do h, x
        inner, _ = counted_loop((y, column) -> (sin.(y .* column .+ x), nothing), 3, h, w)
        return inner, sum(inner)
    end
end

function counting(w, xs)
    (_, total), _ = counted_loop(5, (1, w[:, 1])) do (i, total), _
        return (i + 1, total .* xs[:, i] .+ w[:, mod1(i, 3)]), nothing
    end
    return total
end

function branching(w, xs)
    return counted_loop(5, w[:, 1], xs) do h, x
        return when(() -> w * h, x[1] > 0, h .+ x), maximum(h)
    end
end

"The carried value starts as a constant, and depends on `w` only from the second iteration on."
function extremes(w, xs)
    return counted_loop((h, x) -> (h .* w[:, 1] .+ x, [maximum(h), prod(h)]), 5, [1.0, 0, 2], xs)
end

function descending(w, xs)
    descend(v, x) = v .- 0.1 .* gradient(u -> sum(tanh, u * x), v), nothing
    return counted_loop(descend, 5, w, xs)[1]
end

"Each takes a 3×3 matrix and a 3×5 one."
const LOOP_CASES = [
    "a recurrent network" => (w, xs) -> recurrent_loss(w, reshape(xs, 3, 1, 5)),
    "carried values that swap" => swapping,
    "a loop in a loop" => nested,
    "a counter as an index" => counting,
    "a branch" => branching,
    "a gradient in the body" => descending,
    "extremes and products" => extremes,
    "one iteration" => (w, xs) -> counted_loop((h, x) -> (w * h .+ x, h), 1, xs[:, 2], xs[:, 1:1]),
    "nothing carried" => (w, xs) -> counted_loop((_, x) -> ((), relu.(w * x)), 5, (), xs),
    "an invariant output" => (w, xs) -> counted_loop((_, x) -> ((), w .* w), 5, (), xs),
    "an unchanged state" => (w, xs) -> counted_loop((v, x) -> (v, v * x), 5, w, xs),
    "an overwritten state" => (w, xs) -> counted_loop((_, x) -> (w * x, x), 5, w[:, 1], xs),
    "an accumulated product" => (w, xs) -> counted_loop((v, x) -> (v .+ (w * x) * x', x), 5, w, xs),
    "an accumulator that is read" => (w, xs) -> counted_loop((v, x) -> (v .+ x * x', v), 5, w, xs),
    "a composite" => (w, xs) -> counted_loop((h, x) -> (HotLoop.softmax(h .* x), h), 5, w, xs),
]

@testset "counted loops equal plain Julia, and their gradients finite differences" begin
    rng = Xoshiro(1)
    w, xs = randn(rng, 3, 3), randn(rng, 3, 5)
    test_like_julia(LOOP_CASES, w, xs; agree = close_values)
    total(results) = weighted_total([y isa Real ? [y] : y for y in leaves(results)])
    test_gradients([name => (args -> total(f(args...)), Any[w, xs]) for (name, f) in LOOP_CASES])
end

"A random graph as a loop's body. Its first input is carried, and the rest are sequences or fixed."
function random_counted_loop(seed, kinds)
    g = RandomGraph(seed, Float64, [1, 2, 3, 5], kinds, 1 + seed % 8)
    next = last(findall(x -> size(x) == size(g.values[1]), g.values))
    wanted, count = [next; outputs_of(g)], 2 + seed % 3
    varies = [i > 1 && rand(g.rng, Bool) for i in inputs_of(g)]
    function f(args)
        counted_loop(count, args[1], args[varies]) do state, slices
            inputs = copy(args)
            inputs[1] = state
            inputs[varies] = slices
            results = evaluate(g, inputs, wanted)
            return sin.(results[1]), results[2:end]
        end
    end
    sizes = [v ? (size(x)..., count) : size(x) for (v, x) in zip(varies, g.values[inputs_of(g)])]
    return f, Any[randn(g.rng, dims) for dims in sizes]
end

@testset "random bodies equal plain Julia" begin
    @testset "seed $seed" for seed in 1:(40EFFORT)
        f, args = random_counted_loop(seed, EXACT)
        @test close_values(compiled(f, args), f(args); rtol = 1.0e-10, atol = 1.0e-12)
    end
end

@testset "the gradients of random bodies agree with finite differences" begin
    cases = map(1:(25EFFORT)) do seed
        f, args = random_counted_loop(seed, Any[DIFFERENTIABLE; add_smooth!; add_branch!])
        "seed $seed" => (xs -> weighted_total(leaves(f(xs))), args)
    end
    test_gradients(cases)
end

@testset "a gradient's graph does not grow with the count, and its work grows linearly" begin
    function planned(count)
        slopes(w, xs) = gradient(v -> recurrent_loss(v, xs), w)
        f = compile(slopes, ones(4, 4), ones(4, 2, count))
        return length(IR.reachable(IR.roots(f.loop.program))), f.loop.plan.cost, stablehlo(f)
    end
    short, long = planned(50), planned(500)
    @test short[1] == long[1]
    @test long[2] < 11short[2]
    @test occursin("stablehlo.while", long[3])
end

@testset "a state passes through a loop, with the same bits on any number of threads" begin
    function step(state, xs, _)
        final(h) = counted_loop((y, x) -> (tanh.(y * y .+ x), nothing), 4, h, xs)[1]
        return map(final, state), nothing
    end
    start, data = [randn(Xoshiro(i), 64, 64) ./ 64 for i in 1:3], randn(Xoshiro(4), 64, 4, 3) ./ 64
    expected = foldl((s, t) -> step(s, data[:, :, t], nothing)[1], 1:3; init = start)
    states = [deepcopy(start) for _ in 1:2]
    loops = [compile_loop(step, start; data, threads) for threads in 1:2]
    foreach((loop, state) -> run!(loop, state; data), loops, states)
    @test length(loops[2].plan.lanes) == 2
    @test close_values(states[1], expected; rtol = 1.0e-10)
    @test same_bits(states[2], states[1])
end

"A gated recurrent layer's loss, for a batch of sequences `xs`."
function gated_loss((u, w, bias), xs)
    n = size(w, 2)
    _, hs = counted_loop(size(xs, 3), zeros(n, size(xs, 2)), xs) do h, x
        gates = (u * x .+ bias) .+ w * h
        next = tanh.(gates[1:n, :]) .* sin.(gates[(n + 1):end, :])
        return next, next
    end
    return sum(abs2, hs)
end

function loop_kernels(loop)
    kernels = [call.kernel for lane in loop.plan.lanes for job in lane for call in job.calls]
    return filter(kernel -> kernel isa Engine.CountedLoop, kernels)
end

@testset "only the recurrent products stay in a layer's loops, which threads share" begin
    rng = Xoshiro(2)
    weights, xs = (randn(rng, 64, 3), randn(rng, 64, 32) ./ 8, randn(rng, 64)), randn(rng, 3, 32, 9)
    slopes(ws, x) = gradient(((vs, y),) -> gated_loss(vs, y), (ws, x))
    one, two = (compile(slopes, weights, xs; threads) for threads in 1:2)
    @test length(loop_kernels(one.loop)) == 2 && length(loop_kernels(two.loop)) == 4
    for kernel in loop_kernels(one.loop)
        @test count(call -> Engine.describe(call.kernel)[1] == "product", kernel.calls) == 1
    end
    @test same_bits(one(weights, xs), two(weights, xs))
    points, found = Any[weights..., xs], leaves(two(weights, xs))
    for i in eachindex(points)
        change = randn(rng, size(points[i]))
        moved(t) = Any[j == i ? x .+ t .* change : x for (j, x) in enumerate(points)]
        loss(t) = gated_loss(moved(t)[1:3], moved(t)[4])
        @test sum(found[i] .* change) ≈ (loss(1.0e-6) - loss(-1.0e-6)) / 2.0e-6 rtol = 1.0e-6
    end
end

@testset "a wide loop is sliced only if its body keeps the batch's columns apart" begin
    rng = Xoshiro(3)
    w, xs = randn(rng, 64, 64) ./ 8, randn(rng, 64, 64, 3)
    for (is_sliced, f) in [
            true => (w, h) -> w * h .+ w,
            true => (w, h) -> h ./ sum(abs, h; dims = 1) .+ w[:, 1],
            true => (w, h) -> [h[33:64, :]; h[32:-1:1, :]] .* w[1:1, :],
            false => (w, h) -> h * w,
            false => (w, h) -> h .- sum(h; dims = 2),
            false => (w, h) -> h[:, end:-1:1],
            false => (w, h) -> [h[:, 33:64] h[:, 1:32]],
            false => (w, h) -> h .* h[:, 1],
            false => (w, h) -> permutedims(h),
        ]
        g(w, xs) = counted_loop((h, x) -> (sin.(f(w, h) .+ x), h), 3, w, xs[:, :, end:-1:1])
        program = compile(g, w, xs; threads = 1)
        @test (only(loop_kernels(program.loop)).slices > 1) == is_sliced
        @test close_values(program(w, xs), g(w, xs); rtol = 1.0e-10, atol = 1.0e-12)
    end
end

@testset "a check that fails in any iteration stores nothing" begin
    function step(total, xs, _)
        return counted_loop(3, total, xs) do sum, x
            check(x > 0, "negative")
            return sum .+ x, nothing
        end
    end
    state, data = [0.0], [1.0 1; 2 -1; 3 1]
    @test_throws CheckError("negative", 2) run!(compile_loop(step, state; data), state; data)
    @test state == [6]
end

@testset "a counted loop refuses $name" for (name, text, f) in [
        ("no iterations", "count is 0", (_, x) -> counted_loop((s, _) -> (s, s), 0, x)),
        ("a short sequence", "length 4", (_, x) -> counted_loop((s, _) -> (s, s), 4, x, x)),
        ("a growing state", "size (6,)", (_, x) -> counted_loop((s, _) -> ([s; s], s), 2, x)),
        ("a draw", "Draw an", (rng, x) -> counted_loop((s, _) -> (s, rand(rng, Float64)), 2, x)),
    ]
    test_refused(() -> compile(f, CounterRNG(1), ones(3)), text)
end
