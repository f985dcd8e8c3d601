# Row-wise fusion, hoisting, and the second tier, which must give the interpreter's very bits.

maps_of(f) = unique(first.(Engine.push_maps!(Pair{Engine.Map, Int}[], f.loop.plan, 1)))
compiled_count(f) = count(kernel -> (@atomic kernel.words) != kernel.interpreted, maps_of(f))

"Test that compiling the loops of `f` changes no bit. Returns how many maps that changed."
function test_second_tier(f, inputs)
    before = f(inputs)
    Engine.compile_loops!(f.loop.plan)
    @test same_bits(f(inputs), before)
    return compiled_count(f)
end

function normalised((x, scale, mask))
    centred = x .- sum(x; dims = 1) ./ size(x, 1)
    y = centred ./ sqrt.(sum(abs2, centred; dims = 1) .+ 1) .* scale
    masked = ifelse.(mask, y, minimum(y; dims = 1))
    joined = vcat(y .* 2, relu.(centred))
    return Any[HotLoop.softmax(masked), joined, maximum(centred; dims = 1)]
end

@testset "columns of $rows are one pass, with plain Julia's values" for rows in [2, 7, 16, 45, 1100]
    rng, T = Xoshiro(rows), rows == 45 ? Float64 : Float32
    inputs = Any[randn(rng, T, rows, 5, 13), randn(rng, T, rows), rand(rng, Bool, rows, 5)]
    f = compile(normalised, inputs; threads = 2, width = WIDTHS[mod1(rows, end)])
    exact = normalised(Any[Float64.(inputs[1]), Float64.(inputs[2]), inputs[3]])
    @test close_values(f(inputs), Any[T.(y) for y in exact]; rtol = 20eps(T))
    @test only(unique(call.kernel for call in parts(f.loop))) isa Engine.Map
    inputs[1][end, 2, 3], inputs[1][1, 4, 4] = NaN, -Inf
    @test isnan.(f(inputs)[3]) == isnan.(normalised(inputs)[3])
    @test test_second_tier(f, inputs) == Engine.can_compile() * length(maps_of(f))
end

@testset "random graphs keep their bits" begin
    changed = sum(1:(40EFFORT)) do seed
        sizes = seed % 4 == 0 ? LARGE_SIZES : SMALL_SIZES
        g = RandomGraph(seed, FLOATS[mod1(seed, 2)], sizes, EXACT, 8 + seed % 20)
        inputs, width = fractional(g.rng, g.values[inputs_of(g)]), WIDTHS[mod1(seed, end)]
        return test_second_tier(
            compile(xs -> evaluate(g, xs, outputs_of(g)), inputs; width),
            inputs,
        )
    end
    @test changed >= 40Engine.can_compile()
end

@testset "every routine that has a form in LLVM's IR keeps its bits" begin
    routines = Engine.ROUTINES[filter(Engine.is_compiled, eachindex(Engine.ROUTINES))]
    function awkward(T, seed)
        values = T === Bool ? [false, true] : T[0, 1, -1, 2, -7, 31, 40, 64, 1000]
        T <: AbstractFloat && append!(values, T[-0.0, 0.1, 0.5, -2.5, 1 / 3])
        T <: AbstractFloat && seed > 1 && append!(values, T[NaN, Inf, -Inf])
        return rand(Xoshiro(seed), values, 203)
    end
    for some in Iterators.partition(routines, 24)
        inputs = Any[Any[awkward(T, i) for (i, T) in enumerate(r.args)] for r in some]
        function results(all)
            return map(some, all) do r, xs
                node = IR.add(IR.draft(
                    r.op,
                    HotLoop.Tracer.nodes_of(collect(Any, xs));
                    type = r.result,
                ))
                # A lone operation is left to the interpreter.
                return HotLoop.Tracer.traced(
                    IR.select(
                        IR.apply(:equal, node, 1),
                        IR.constant(node.graph, node.type, 0),
                        node,
                    ),
                    [203],
                )
            end
        end
        @test test_second_tier(compile(results, inputs), inputs) ==
            Engine.can_compile() * length(some)
    end
end

@testset "a plan is compiled once it is hot, and a run goes on where it was" begin
    x = zeros(Float32, 4096)
    loop = compile_loop((x, _, _) -> (abs.(x .* 2 .- x) .+ 1, nothing), x; threads = 1)
    steps = ceil(Int, Engine.HOT_NANOSECONDS / loop.plan.cost)
    run!(loop, x; steps = steps ÷ 2)
    @test compiled_count((; loop)) == 0
    foreach(_ -> run!(loop, x; steps), 1:2)
    @test compiled_count((; loop)) == Engine.can_compile()
    @test all(==(steps ÷ 2 + 2steps), x)
end

@testset "work on settings alone is done once in a call, and again in the next" begin
    step(x, _, w) = x .+ (w * w)' * x, w * w
    x, w = whole(Xoshiro(1), Float64, 9, 9), whole(Xoshiro(2), Float64, 9, 9)
    loop, expected = compile_loop(step, x; hyper = w), copy(x)
    products = filter(
        call -> call.kernel isa Union{Engine.TiledProduct, Engine.DotProduct},
        parts(loop),
    )
    @test sort(map(call -> length(call.conditions), products)) == [0, 1]
    for setting in (w, w .+ 1)
        squares = run!(loop, x; hyper = setting, steps = 3)
        foreach(_ -> expected = step(expected, nothing, setting)[1], 1:3)
        @test x == expected
        @test squares == repeat(setting * setting, 1, 1, 3)
    end
end

@testset "sums over a large batch are sliced, and exact" for batch in (256, 1024, 4096, 300, 257)
    rng = Xoshiro(batch)
    inputs = Any[whole(rng, Float32, n, batch) for n in (33, 20, 33)]
    f((a, b, c)) = Any[a * b' .+ c * b', sum(a; dims = 2), sum(a .* c; dims = 2), sum(a)]
    @test same_values(compiled(f, inputs; threads = 2), f(inputs))
end

@testset "strided and transposed copies: seed $seed" for seed in 1:(60EFFORT)
    rng = Xoshiro(seed)
    x = whole(rng, FLOATS[mod1(seed, 2)], rand(rng, [1, 3, 4, 7, 8, 19, 70], 3)...)
    order, step = randperm(rng, 3), rand(rng, 1:2)
    f(x) = Any[
        permutedims(x, order),
        x[1:step:end, :, :],
        reshape(permutedims(x, order), :, 1) .+ 1,
    ]
    @test same_values(compiled(f, x; threads = 2), f(x))
end
