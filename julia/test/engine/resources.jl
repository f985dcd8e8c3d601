function heavy_step(state, _, _)
    x = tanh.(state.x * state.x .+ randn(state.rng, Float32, size(state.x)))
    check(isfinite(sum(x)), "not finite")
    return (; x, state.rng), last_step(sum(x))
end

working_bytes(loop) = loop.plan.arena_bytes + Engine.shadow_bytes(loop.plan.shadows)

heavy_state() = (; x = zeros(Float32, 128, 128), rng = CounterRNG(1))

@testset "allocation does not grow with steps on $threads threads" for threads in 1:2
    state = heavy_state()
    loop = compile_loop(heavy_step, state; threads)
    bytes(steps) = @allocated run!(loop, state; steps)
    bytes(2)
    @test length(loop.plan.lanes) == threads
    @test minimum(_ -> bytes(300), 1:3) <= minimum(_ -> bytes(2), 1:3) + 1024
end

@testset "a sparse update needs no copy of its table" begin
    table, ids = zeros(Float32, 16, 50_000), reshape([3, 7, 3, 50_000], 4, 1)
    loss(columns) = sum(abs2, columns .- 1)
    column_step(o) = function (state, ids, _)
        grads = gradient(loss, state[1][:, ids])
        return optimise_columns(o, state[1], ids, grads, state[2]), nothing
    end
    whole_gradient(table, ids) = gradient(t -> loss(t[:, ids]), table)
    steps = [
        "scatter_add" =>
            (s, ids, lr) -> (
                (scatter_add(s[1], ids, -lr .* gradient(loss, s[1][:, ids])), s[2]),
                nothing,
            ),
        "written densely" =>
            (s, ids, lr) -> ((s[1] .- lr .* whole_gradient(s[1], ids), s[2]), nothing),
        "through optimise" =>
            (s, ids, lr) -> (optimise(SGD(lr), s[1], whole_gradient(s[1], ids), s[2]), nothing),
        "columns" => column_step(SGD(0.25)),
    ]
    @testset "$name" for (name, step) in steps
        state = (copy(table), optimiser_state(SGD(0), table))
        loop = compile_loop(step, state; data = ids, hyper = 0.25f0)
        run!(loop, state; data = ids, hyper = 0.25f0)
        @test working_bytes(loop) < sizeof(table) ÷ 100
        @test state[1][1, [3, 7, 50_000]] == [1, 0.5, 0.5]
        @test sum(state[1]) == 32
    end
    @testset "$(typeof(o))" for o in (Adagrad(0.1), Adam(0.1))
        loop = compile_loop(column_step(o), (table, optimiser_state(o, table)); data = ids)
        @test working_bytes(loop) < sizeof(table) ÷ 100
    end
    @testset "two lookups in one table" begin
        step(t, ids, lr) = t .- lr .* gradient(t -> sum(t[:, ids] .* t[:, reverse(ids)]), t),
            nothing
        state = ones(Float32, size(table))
        loop = compile_loop(step, state; data = ids, hyper = 0.25f0)
        run!(loop, state; data = ids, hyper = 0.25f0)
        @test working_bytes(loop) < sizeof(table) ÷ 100
        @test state[1, [1, 3, 7, 50_000]] == [1, 0, 0.5, 0.5]
    end
end

@testset "the caller's subnormal mode is restored" begin
    halve = compile(x -> (check(x > 0, "negative"); x / 2), 1.0f0)
    for mode in (true, false)
        set_zero_subnormals(mode)
        @test halve(floatmin(Float32)) === 0.0f0
        @test get_zero_subnormals() == mode
        @test_throws CheckError halve(-1.0f0)
        @test get_zero_subnormals() == mode
    end
end

@testset "threads share one compiled loop while the collector runs" begin
    code = """
    using HotLoop
    step(x, _, _) = tanh.(x * x .+ 1 ./ (1 .+ x')), nothing
    start(i) = Float32[sin(i * r * c) for r in 1:128, c in 1:128]
    loop = compile_loop(step, start(1); threads = 3)
    finish(i) = (x = start(i); run!(loop, x; steps = 40); GC.gc(false); x)
    print(map(fetch, [Threads.@spawn finish(i) for i in 1:12]) == map(finish, 1:12))
    """
    @test read(addenv(julia_command(code), "JULIA_NUM_THREADS" => "3"), String) == "true"
end

@testset "a container's quota limits the threads" begin
    mktempdir() do root
        @test Engine.quota_cores(root) == typemax(Int)
        for (text, cores) in (
                "max 100000" => typemax(Int),
                "250000 100000" => 2,
                "5000 100000" => 1,
            )
            write(joinpath(root, "cpu.max"), text, '\n')
            @test Engine.quota_cores(root) == cores
        end
    end
    @test withenv(Engine.default_threads, "HOTLOOP_THREADS" => "3") == 3
    @test_throws "HOTLOOP_THREADS" withenv(Engine.default_threads, "HOTLOOP_THREADS" => "many")
end
