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

@testset "a state that its check depends on is at home after $steps steps" for steps in 1:7
    function step(x, _, limit)
        new = reverse(x) .+ x .* 2
        check(sum(new) < limit, "too large")
        return new, nothing
    end
    # The sum triples with each step, so the fifth and the sixth are the first to fail.
    for (limit, passing) in (1.0f9 => 7, 1000.0f0 => 4, 3000.0f0 => 5)
        x, expected = Float32[1, 2, 3], Float32[1, 2, 3]
        loop = compile_loop(step, x; hyper = limit)
        @test length(loop.plan.shadows) == 1
        if steps > passing
            @test_throws CheckError run!(loop, x; hyper = limit, steps)
        else
            run!(loop, x; hyper = limit, steps)
        end
        foreach(_ -> expected = reverse(expected) + 2expected, 1:min(steps, passing))
        @test x == expected
    end
end

"Drive a pacer for `steps` calls of one step, and return the share of the time on the slower way."
function slower_share(pacer, steps, together, alone)
    wasted = total = 0
    for _ in 1:steps
        cost = pacer.alone ? alone : together
        wasted, total = wasted + cost * (cost > min(together, alone)), total + cost
        Engine.note!(pacer, 1, cost)
    end
    return wasted / total
end

@testset "the pacer keeps to the faster way, and follows when that changes" begin
    rng, pacer = Xoshiro(3), Engine.Pacer()
    @testset "round $round" for round in 1:20
        fast = rand(rng, round % 4 < 2 ? (10_000:200_000) : (200_000:1_000_000))
        slow = fast * rand(rng, 3:6) ÷ 2
        ways = iseven(round) ? (fast, slow) : (slow, fast)
        @test slower_share(pacer, 2 * 10^9 ÷ fast, ways...) < 0.1
    end
end

@testset "a hiccup does not move the pacer to the slower way" begin
    pacer, together, alone = Engine.Pacer(), 100_000, 150_000
    slower_share(pacer, 1000, together, alone)
    shares = map(1:200) do _
        pacer.alone || Engine.note!(pacer, 1, 50together)
        return slower_share(pacer, 137, together, alone)
    end
    @test sum(shares) / length(shares) < 0.03
end

@testset "a run that changes between one thread and two gives the same state" begin
    rng, adam = Xoshiro(4), Adam(0.01)
    x, start = randn(rng, Float32, 64, 200), Any[randn(rng, Float32, 64, 64) ./ 8 for _ in 1:2]
    function step((weights, memory), _, x)
        grads = map(w -> relu.(w' * x) * x', weights)
        weights, memory = optimise(adam, weights, grads, memory)
        check(isfinite(sum(sum, weights)), "finite")
        return (weights, memory), sum(first(weights))
    end
    ends = map((1, 2)) do threads
        state = (map(copy, start), optimiser_state(adam, start))
        loop = compile_loop(step, state; hyper = x, threads)
        @test (loop.plan.solo !== nothing) == (threads == 2)
        sums = [run!(loop, state; hyper = x, steps) for steps in (1, 1501, 2, 500)]
        return state, sums
    end
    @test ends[1] == ends[2]
end
