@testset "the tracer refuses $name" for (name, text, f) in [
        ("if", "ifelse", x -> sum(x) > 0 ? x : -x),
        ("&&", "ifelse", x -> x[1] > 0 && x[2] > 0),
        ("if in a broadcast", "ifelse", x -> map(y -> y > 0 ? y : 0.0, x)),
        ("setindex!", "in place", x -> x[1] = 0),
        (".+=", "in place", x -> x .+= 1),
        ("a broadcast into a slice", "in place", x -> x[1:2] .= 0),
        ("fill!", "in place", x -> fill!(x, 0)),
        ("a broadcast into an ordinary array", "in place", x -> zeros(3) .= x),
        ("storing into an ordinary array", "ordinary array", x -> zeros(3)[1] = x[1]),
        ("a traced mask", "size would vary", x -> x[x .> 0]),
        ("a float index", "integers", x -> x[x]),
        ("a traced range", "not known", x -> x[1:trunc(Int, x[1])]),
        ("an empty slice", "Empty", x -> x[1:0]),
        ("findall", "not known", x -> findall(>(0), x)),
        ("an unknown reduction", "reduced by", x -> reduce(-, x)),
        ("an unknown function", "can't be traced", x -> nextfloat.(x)),
        ("a method for Float64 only", "any `Real`", x -> ((y::Float64) -> y).(x)),
        (
            "an element that is kept",
            "kept an element",
            x -> (map(z -> (global kept_element = z), x); x .* kept_element),
        ),
        ("a check of floats", "Bools", x -> check(x, "never")),
        ("unlike sides of when", "size (3,)", x -> when(() -> x[1:2], x[1] > 0, x)),
        ("a gradient of an array", "one float", x -> gradient(identity, x)),
        ("a gradient in integers", "no gradient", x -> gradient(sum, trunc.(Int, x))),
        (
            "a gradient of scatter",
            "scatter_add",
            x -> gradient(y -> sum(scatter(y, [1], y[2:2])), x),
        ),
        ("a result that is no array", "neither", x -> Set([1])),
    ]
    test_refused(() -> compile(f, [1.0, 2, 3]), text)
end

@testset "wrong sizes throw as in Base" begin
    x = ones(2, 3)
    for f in (
            x -> x * x,
            x -> x .+ x',
            x -> [x; x'],
            x -> reshape(x, 4, 2),
            x -> scatter_add(x, [1], x),
        )
        @test_throws DimensionMismatch compile(f, x)
    end
    @test_throws BoundsError compile(x -> x[3, 1], x)
    @test_throws BoundsError compile(x -> x[:, [1, 4]], x)
end

@testset "arguments that can't be compiled are named" begin
    test_refused(() -> compile(identity, ones(Float16, 2)), "the argument: Float16")
    test_refused(() -> compile(+, [1.0], [1.0])([1.0], ones(2)), "argument 2 should have size (1,)")
    test_refused(() -> compile(identity, (; a = Set())), ".a is a Set")
    test_refused(() -> compile(identity, (; a = Float32[])), ".a is empty")
    test_refused(() -> compile(identity, 1.0; threads = 0), "threads is 0")
    test_refused(() -> compile(identity, 1.0; width = 5), "width is 5")
    test_refused(() -> compile_loop((s, _, _) -> (s, 1), [1.0]; data = (; x = 1.0)), "data.x")
end

@testset "a step must keep its state's form" begin
    state = (; w = ones(Float32, 2))
    refused(step, text) = test_refused(() -> compile_loop((s, _, _) -> step(s), state), text)
    refused(s -> s, "(new_state, outputs)")
    refused(s -> ((; w = 0.1 .* s.w), nothing), "0.1f0")
    refused(s -> ((; w = s.w[1:1]), nothing), "state.w should be Float32 of size (2,)")
    refused(s -> ((; v = s.w), nothing), "entries")
end

@testset "a traced value can't leave its compilation" begin
    kept = Ref{Any}()
    compile(x -> kept[] = x, [1.0])
    test_refused(() -> kept[] .+ 1, "outside")
    test_refused(() -> compile(x -> x .+ kept[], [1.0]), "another compilation")
    test_refused(() -> compile(_ -> kept[], [1.0]), "another compilation")
end

@testset "a run refuses other arguments, and changes nothing" begin
    step(s, x, h) = (; a = s.a .+ x, b = h.f.(s.b .* h.n)), nothing
    state, data, hyper = (; a = ones(2), b = ones(2)), ones(2, 3), (; n = 2, f = abs)
    loop, memory = compile_loop(step, state; data, hyper), ones(4)
    refused(text, s = state; options...) = test_refused(
        () -> run!(loop, s; data, hyper, options...),
        text,
    )
    refused("state.b should have size (2,)", (; state.a, b = ones(3)))
    refused("dense array of Float64", (; state.a, b = ones(Float32, 2)))
    refused("dense array of Float64", (; state.a, b = view(memory, 1:2:3)))
    refused("entries", (; state.a))
    refused("state.a shares memory with state.b", (; state.a, b = state.a))
    refused("shares memory", (; a = view(memory, 1:2), b = view(memory, 2:3)))
    refused("shares memory with data", (; state.a, b = view(data, :, 3)))
    refused("data should have size (2, 4)"; steps = 4)
    refused("at least one step"; steps = 0)
    refused("hyper.n was compiled for Int64"; hyper = (; n = 0.5, f = abs))
    refused("hyper.f was abs"; hyper = (; n = 2, f = sin))
    @test state == (; a = ones(2), b = ones(2))
    run!(loop, (; b = view(memory, 1:2), a = view(memory, 3:4)); data = ones(Float32, 3, 2)', hyper)
    @test memory == [8, 8, 4, 4]
    test_refused(() -> compile(identity, Int32(1))(2^40), "Int32")
    test_refused(() -> run!(compile_loop((s, _, _) -> (s, nothing), 1.0), 1.0), "fill(x)")
end

@testset "results go `into` arrays that fit, and that are not arguments" begin
    x, y = [1.0, 2.0], zeros(2)
    f = compile(x -> (sum(x), (; twice = 2x)), x)
    @test f(x; into = (0.0, (; twice = y))) == (3, (; twice = [2, 4])) && y == [2, 4]
    test_refused(() -> f(x; into = (0.0, (; twice = zeros(3)))), "into.2.twice should be a dense")
    test_refused(() -> f(x; into = (0.0, (; twice = x))), "shares memory")
    @test x == [1, 2]
end
