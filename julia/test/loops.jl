"A random step. Inputs become states, data or settings, and states take any value of their size."
function random_loop(seed, sizes)
    kinds = Any[EXACT; add_branch!; add_branch!; seed % 3 == 0 ? [add_check!, add_check!] : []]
    g = RandomGraph(seed, Float64, sizes, kinds, 1 + seed % 13)
    states = filter(
        i -> i == 1 || rand(g.rng) < (length(g.values[i]) == 1 ? 0.2 : 0.7),
        inputs_of(g),
    )
    updates = map(states) do i
        dims = dims_of(g, i)
        new = rand(g.rng, findall(x -> size(x) == dims, g.values))
        for _ in 1:rand(g.rng, 0:2)
            new = rand(
                g.rng,
                Any[
                    () -> step!(branch, g, number!(g), new, i),
                    () -> step!(branch, g, number!(g), i, new),
                    () -> step!((a, b) -> a .+ b, g, new, operand!(g, dims)),
                    () -> step!(a -> a[end:-1:1, 1:1:end, 1:1:end], g, new),
                    () -> add_scatter_add!(g, new),
                ],
            )()
        end
        new
    end
    others = setdiff(inputs_of(g), states)
    data = filter(_ -> rand(g.rng) < 0.8, others)
    hyper, outputs = setdiff(others, data), outputs_of(g)
    order, finals = sortperm([states; data; hyper]), rand(g.rng, Bool, length(outputs))
    function step(state, batch, settings; watch = identity)
        values = evaluate(g, Any[state; batch; settings][order], [updates; outputs]; watch)
        new = splice!(values, eachindex(updates))
        return new, (values[.!finals], last_step(values[finals]))
    end
    return (;
        step,
        state = deepcopy(g.values[states]),
        data = Any[whole(g.rng, Float64, dims_of(g, i)..., 6) for i in data],
        hyper = deepcopy(g.values[hyper]),
    )
end

"Run on ordinary arrays, up to a failed check or for as long as the arithmetic stays exact."
function plain_run(case)
    state, history, exact = case.state, Any[], true
    watch(x) = (exact &= maximum(abs, x) < 2^16; x)
    for t in 1:6
        batch = Any[x[:, :, :, t] for x in case.data]
        result = result_or_failure(() -> case.step(state, batch, case.hyper; watch))
        exact || t == 1 || break
        result isa CheckError && return state, CheckError(result.message, t), t
        state = result[1]
        push!(history, result[2])
    end
    stacked = Any[stack([step[1][i] for step in history]) for i in eachindex(history[1][1])]
    return state, (stacked, history[end][2]), length(history)
end

@testset "random loops equal the same step on ordinary arrays" begin
    failures, shared = 0, 0
    @testset "seed $seed" for seed in 1:(300EFFORT)
        large = seed % 7 == 0
        case = random_loop(seed, large ? LARGE_SIZES : [1, 2, 3, 17])
        expected_state, expected, steps = plain_run(case)
        state, data = deepcopy(case.state), Any[x[:, :, :, 1:steps] for x in case.data]
        loop = compile_loop(case.step, state; data, case.hyper, threads = 2 + seed % 2)
        actual = result_or_failure(() -> run!(loop, state; data, case.hyper, steps))
        @test same_values(state, expected_state)
        @test expected isa CheckError ? actual == expected : same_values(actual, expected)
        failures += expected isa CheckError
        shared += length(loop.plan.lanes) > 1
    end
    @test failures >= 10
    @test shared >= 10
end

@testset "states trade places" begin
    state = ([1.0, 2], [3.0, 4], [5.0, 6])
    loop = compile_loop((s, _, _) -> ((s[2], s[3], s[1]), s[1]), state)
    @test run!(loop, state; steps = 4) == [1 3 5 1; 2 4 6 2]
    @test state == ([3, 4], [5, 6], [1, 2])
end

@testset "a state may become its own transpose, shift or square" begin
    for f in (x -> x', x -> vcat(x[2:end, :], x[1:1, :]), x -> x * x, x -> x .+ x', x -> x .- x[1])
        x = whole(Xoshiro(1), Float32, 37, 37)
        expected = f(f(x)) .+ 0
        run!(compile_loop((x, _, _) -> (f(x), nothing), x), x; steps = 2)
        @test x == expected
    end
end

@testset "a run carries on after a failed check" begin
    function step(state, x, _)
        total = state.total .+ x
        check(total < 10, "too much")
        return (; total, count = state.count .+ 1, odd = .!state.odd), total
    end
    state = (; total = fill(0.0), count = fill(0), odd = fill(false))
    loop = compile_loop(step, state; data = [0.0])
    @test_throws CheckError("too much", 4) run!(loop, state; data = [1.0, 2, 3, 4, 0])
    @test map(only, state) == (; total = 6, count = 3, odd = true)
    @test run!(loop, state; data = [1.0, -7]) == [7, 0]
end

@testset "an index out of range stores nothing" begin
    step(table, ids, _) = scatter_add(table, ids, ones(2, 2)), nothing
    for bad in (0, 4, -1, typemax(Int), typemin(Int))
        table, ids = zeros(2, 3), [1 2; 1 bad]
        loop = compile_loop(step, table; data = ids)
        @test_throws CheckError("an index is outside 1:3", 2) run!(loop, table; data = ids)
        @test table == [2 0 0; 2 0 0]
    end
end

@testset "a run longer than one time slice has one last step" begin
    state, steps = fill(0), 3_000_000
    loop = compile_loop((n, _, _) -> (n .+ 1, (2n, last_step(3n))), state)
    every, final = run!(loop, state; steps)
    @test every == 0:2:(2steps - 2)
    @test final == 3(steps - 1)
end
