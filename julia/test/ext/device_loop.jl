# One loop that uses every kind of port, for back ends that run on a device. Its results are worked
# on paper. `tests/test_reactant.py` runs it too.

function mixed_step(state, (x, n), (; scale))
    check(n >= 0, "n is negative")
    check(n < 1000, "n is too large")
    total = state.total .+ scale .* x
    odd = when(() -> .!state.odd, isodd(n), state.odd)
    # At 0 the slope of `relu` is 0, and that of `stop_gradient(v) * v` is `v`.
    slope = gradient(v -> sum(relu.(v) .+ stop_gradient(v) .* v), x)
    curvature = gradient(a -> gradient(b -> b^3, a), scale)
    return (; total, odd), (; slope, twice = 2n, last = last_step((; total, curvature)))
end

"`build(step, state; data, hyper)` compiles a loop. It should have room for fewer than `steps` steps."
function test_device_loop(build, steps::Int)
    fresh() = (; total = zeros(Float32, 2, 3), odd = fill(false))
    x, n = Float32.(rand(Xoshiro(1), -2:2, 2, 3, steps)), collect(1:steps)
    sum_of(count) = 2 .* dropdims(sum(x[:, :, 1:count]; dims = 3); dims = 3)
    hyper = (; scale = 2.0f0)
    loop = build(mixed_step, fresh(); data = (x, n), hyper)

    state = fresh()
    outputs = run!(loop, state; data = (x, n), hyper)
    @test outputs.slope == (x .> 0) .+ x
    @test outputs.twice == 2n
    @test outputs.last == (; total = sum_of(steps), curvature = 12)
    @test state == (; total = sum_of(steps), odd = fill(isodd(cld(steps, 2))))

    for (step, bad, message) in [
            (1, -1, "negative"),
            (3, 1000, "too large"),
            (steps, -1, "negative"),
        ]
        state, spoilt = fresh(), copy(n)
        spoilt[step] = bad
        @test_throws CheckError("n is $message", step) run!(loop, state; data = (x, spoilt), hyper)
        @test state == (; total = sum_of(step - 1), odd = fill(isodd(step ÷ 2)))
    end
    return nothing
end
