@testset "random graphs agree with finite differences" begin
    kinds = Any[DIFFERENTIABLE; add_smooth!; add_smooth!; add_branch!]
    for seeds in Iterators.partition(1:(100EFFORT), 25)
        cases = map(seeds) do seed
            g = RandomGraph(seed, Float64, [1, 2, 3, 5, 9], kinds, 1 + seed % 12)
            wanted = outputs_of(g)
            f(xs) = weighted_total(evaluate(g, xs, wanted))
            "seed $seed" => (f, fractional(g.rng, g.values[inputs_of(g)]))
        end
        test_gradients(cases)
    end
end

@testset "array functions agree with finite differences" begin
    x = randn(Xoshiro(1), 3, 4)
    cases = [
        "prod" => x -> prod(x; dims = 1),
        "maximum" => x -> maximum(x; dims = 2),
        "norm" => x -> [norm(x), norm(x, 1), norm(x, 3), norm(x, Inf)],
        "repeat" => x -> repeat(x, 2, 3),
        "repeated ids" => x -> x[[1, 1, 3], [4, 2, 4]],
        "powers" => x -> x.^3 .+ abs.(x).^1.5 .+ 2 .^ x .+ x.^3.0,
        "activations" => x -> elu.(x) .+ silu.(x) .+ gelu.(x) .+ softplus.(x),
        "layer_norm" => x -> layer_norm(x, x[:, 1], x[:, 2]),
        "outer product" => x -> x[:, 1] * x[1, :]',
        "unused argument" => x -> [1.0],
    ]
    test_gradients([name => (xs -> weighted_total([f(xs[1])]), Any[x]) for (name, f) in cases])
end

@testset "kinks, ties and stops of $T" for T in FLOATS
    cases = [
        "relu" => (x -> sum(relu.(x)), [-1, 0, 1], [0, 0, 1]),
        "abs" => (x -> sum(abs, x), [-1, 0, 1], [-1, 0, 1]),
        "clamp" => (x -> sum(clamp.(x, -1, 1)), [-2, -1, 1, 2], [0, 1, 1, 0]),
        "max" => (x -> max(x[1], x[2]), [1, 1], [0, 1]),
        "min" => (x -> min(x[1], x[2]), [1, 1], [1, 0]),
        "maximum" => (maximum, [2, 1, 2], [0.5, 0, 0.5]),
        "minimum" => (minimum, [1, 1, 1, 1, Inf], [0.25, 0.25, 0.25, 0.25, 0]),
        "prod" => (prod, [2, 0, 3], [0, 6, 0]),
        "prod of zeros" => (prod, [0, 0, 3], [0, 0, 0]),
        "softplus" => (x -> sum(softplus.(x)), [-1000, 0, 1000], [0, 0.5, 1]),
        "elu" => (x -> sum(elu.(x)), [-1000, 0, 1000], [0, 1, 1]),
        "sigmoid" => (x -> sum(sigmoid.(x)), [-1000, 0, 1000], [0, 0.25, 0]),
        "tanh" => (x -> sum(tanh.(x)), [-1000, 0, 1000], [0, 1, 0]),
        "square" => (x -> sum(x.^2), [-3, 0], [-6, 0]),
        "rounding" => (x -> sum(x .* floor.(x) .+ round.(x)), [1.5, -0.5], [1, -1]),
        "stop_gradient" => (x -> sum(x .* stop_gradient(x)), [2, 3], [2, 3]),
        "straight through" => (x -> sum(x .+ stop_gradient(round.(x) .- x)), [0.25], [1]),
        "other precision" => (x -> sum(Float32.(x) .* Float64.(x)), [2, 3], [4, 6]),
        "second derivative" => (x -> sum(gradient(y -> sum(y.^3), x)), [2, 3], [12, 18]),
        "third derivative" => (x -> gradient(y -> gradient(z -> z^4, y), x[1]), [2], [48]),
        # Confusing the two perturbations gives 2.
        "captured variable" => (x -> x[1] * gradient(y -> x[1] + y, x[1]), [5], [1]),
        "stop inside a nest" => (x -> sum(gradient(y -> sum(y .* stop_gradient(y)), x)), [2], [0]),
    ]
    points = Any[convert(Vector{T}, x) for (_, (_, x, _)) in cases]
    found = compiled(xs -> Any[gradient(f, x) for ((_, (f, _, _)), x) in zip(cases, xs)], points)
    @testset "$name" for ((name, (_, _, expected)), actual) in zip(cases, found)
        @test same_values(actual, convert(Vector{T}, expected))
    end
end

@testset "gradients of gradients agree with finite differences" begin
    kinds = Any[DIFFERENTIABLE; add_smooth!; add_smooth!; add_smooth!]
    graphs = [RandomGraph(seed, Float64, [1, 2, 3, 5], kinds, 6) for seed in 1:(12EFFORT)]
    wanted = map(outputs_of, graphs)
    points = Any[fractional(g.rng, g.values[inputs_of(g)]) for g in graphs]
    inner(i, xs) = weighted_total(gradient(
        ys -> weighted_total(evaluate(graphs[i], ys, wanted[i])),
        xs,
    ))
    first_order = compile(all -> Any[inner(i, xs) for (i, xs) in enumerate(all)], points)
    second_order = compiled(
        all -> Any[gradient(ys -> inner(i, ys), xs) for (i, xs) in enumerate(all)],
        points,
    )
    @testset "seed $i" for (i, xs) in enumerate(points)
        f(ys) = first_order(Any[j == i ? ys : other for (j, other) in enumerate(points)])[i]
        direction = fractional(Xoshiro(i), xs)
        @test sum(map(dot, second_order[i], direction)) ≈
            slope(f, xs, direction) rtol = 1.0e-6 atol = 1.0e-6
    end
end

@testset "a gradient has its argument's structure, outside a compilation too" begin
    x = (; a = 2.0, b = [[1.0, 2], [3.0;;]], c = (4.0f0,))
    value, grads = value_and_gradient(x -> (x.a * sum(x.b[1]) + x.c[1], x.b[2]), x)
    @test value == (10, [3;;])
    @test grads == (; a = 3, b = [[2, 2], [0;;]], c = (1,))
    @test grads.c[1] isa Float32
end
