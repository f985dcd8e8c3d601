# Losses that are written one example at a time.

using Statistics: mean

"The operations that tracing `f(args...)` gives, with those inside gradients and loops."
function operation_count(f, args...)
    program, _ = HotLoop.Tracer.record(
        HotLoop.Stateless(f),
        (;),
        (;),
        HotLoop.Tracer.Arguments(args),
    )
    inner(node) = node.value isa Union{IR.Loop, IR.Objective} ? total(node.value.body.results) : 1
    total(roots) = sum(inner, IR.reachable(roots))
    return total(IR.roots(program))
end

pair_loss(w, c, y) = (p = 1 / (1 + exp(-dot(w, c))); -(y * log(p) + (1 - y) * log(1 - p)))

const PER_EXAMPLE_FORMS = [
    "a generator" =>
        (W, C, is, js, ys) -> mean(pair_loss(W[i, :], C[j, :], y) for (i, j, y) in zip(is, js, ys)),
    "a comprehension" =>
        (W, C, is, js, ys) -> mean([
            pair_loss(W[is[k], :], C[js[k], :], ys[k])
            for k in eachindex(ys)
        ]),
    "map" =>
        (W, C, is, js, ys) -> mean(map((i, j, y) -> pair_loss(W[i, :], C[j, :], y), is, js, ys)),
    "a broadcast over zip" =>
        function (W, C, is, js, ys)
            one((i, j, y)) = pair_loss(W[i, :], C[j, :], y)
            return mean(one.(zip(is, js, ys)))
        end,
    "eachrow" => (W, C, is, js, ys) -> mean(pair_loss.(eachrow(W)[is], eachrow(C)[js], ys)),
    "a for loop" =>
        function (W, C, is, js, ys)
            total = 0.0
            @inbounds @views for k in eachindex(ys)
                @fastmath s = W[is[k], 1] * C[js[k], 1] + dot(W[is[k], 2:end], C[js[k], 2:end])
                @fastmath total -= ys[k] * s - log1p(exp(s))
                k == 1 && @info "first" s total
            end
            return total / length(ys)
        end,
]

function pair_data(count; rows = 300)
    rng = Xoshiro(count)
    tables = randn(rng, rows, 2), randn(rng, rows, 2)
    return tables, (rand(rng, 1:rows, count), rand(rng, 1:rows, count), rand(rng, Bool, count))
end

"The gradient of the mean pair loss, worked out on paper."
function pair_gradients((W, C), (is, js, ys))
    dW, dC = zero(W), zero(C)
    for (i, j, y) in zip(is, js, ys)
        slope = (1 / (1 + exp(-dot(W[i, :], C[j, :]))) - y) / length(ys)
        dW[i, :] += slope * C[j, :]
        dC[j, :] += slope * W[i, :]
    end
    return dW, dC
end

Base.with_logger(Base.NullLogger()) do
    @testset "a loss written with $name" for (name, loss) in PER_EXAMPLE_FORMS
        passed(tables, data) = gradient((W, C) -> loss(W, C, data...), tables...)
        tables, data = pair_data(40)
        @test close_values(passed(tables, data), pair_gradients(tables, data))
        @test close_values(compiled(passed, tables, data), pair_gradients(tables, data))
        # Ten times the examples are the same operations, on longer arrays.
        few, many = pair_data(40; rows = 9000), pair_data(400; rows = 9000)
        @test operation_count(passed, many...) == operation_count(passed, few...)
        @test operation_count(x -> passed(x, many[2]), many[1]) ==
            operation_count(x -> passed(x, few[2]), few[1])
    end
end

@testset "tables may be parts of one flat vector, and be cut out for each example" begin
    (W, C), data = pair_data(40)
    table(θ, n) = reshape(θ[(600n - 599):(600n)], 300, 2)
    loss(θ) = mean(pair_loss(table(θ, 1)[i, :], table(θ, 2)[j, :], y) for (i, j, y) in zip(data...))
    @test gradient(loss, [W C][:]) ≈ reduce(hcat, pair_gradients((W, C), data))[:]
    @test operation_count(θ -> gradient(loss, θ), [W C][:]) < 60
end

@testset "gradient sees what its function captures as it is now, and compiles once" begin
    (tables, data), (_, others) = pair_data(40), pair_data(41)
    loss(W, C) = last(PER_EXAMPLE_FORMS[1])(W, C, data...)
    gradient(loss, tables...)
    plan = last(HotLoop.RECENT_PLANS[end])
    foreach((old, new) -> copyto!(old, new[1:40]), data, others)
    @test close_values(gradient(loss, tables...), pair_gradients(tables, data))
    @test last(HotLoop.RECENT_PLANS[end]) === plan
    @test [gradient(x -> scale * x, 1.0) for scale in (2.0, 3.0)] == [2, 3]
end

@testset "an id out of range in any example ends the run" begin
    tables, (is, js, ys) = pair_data(40)
    loss = compile(last(PER_EXAMPLE_FORMS[1]), tables..., is, js, ys)
    @test_throws "outside 1:300" loss(tables..., is, [js[1:38]; 301; 1], ys)
end

@testset "a value that only decides a test adds no NaN to the gradient of its like" begin
    loss(x) = sum(ifelse(sqrt(x[i, 1]) > 0, 1, 2) * sqrt(x[i, 2]) for i in 1:20)
    @test gradient(loss, [zeros(20) fill(4.0, 20)]) == [zeros(20) fill(0.5, 20)]
end

@testset "a total of differences keeps each one's accuracy" begin
    x = [fill(1.0f7, 30) fill(1.0f7 - 1, 30)]
    @test compiled(x -> sum(x[i, 1] - x[i, 2] for i in 1:30), x) == 30
end

"A loop over the columns of `x` whose pass is a random graph, and which may carry a value."
function random_for_loop(seed, kinds; carries)
    g = RandomGraph(seed, Float64, [1, 2, 3], kinds, 2 + seed % 7)
    wanted, rng = outputs_of(g), Xoshiro(seed)
    count = carries ? 60 : rand(rng, 8:30)
    examples = g.values[inputs_of(g)]
    roles = [rand(rng, (:shared, :passed, :captured)) for _ in examples]
    roles[1] = :passed
    data = Any[
        role === :shared ? x : stack(x .* rand(rng, (-1, 1)) for _ in 1:count)
        for (role, x) in zip(roles, examples)
    ]
    order = rand(rng, Bool) ? collect(1:count) : rand(rng, 1:count, count)
    function f(xs)
        total, state, kept = 0.0, 0.0, Any[]
        for k in order
            args = map(roles, xs, data) do role, x, plain
                role === :shared ? x : copy(selectdim(role === :passed ? x : plain, ndims(x), k))
            end
            carries && (args[1] = args[1] .+ state)
            y = sum(sum, evaluate(g, Any[args...], wanted))
            state = ifelse(y > state, 1.0, -1.0) * carries
            isodd(k) ? (total += y) : (total -= 2y)
            push!(kept, y)
        end
        return total, reduce(vcat, kept), kept[3]
    end
    return f, data
end

@testset "random for loops give what Julia does, carries = $carries" for carries in (false, true)
    @testset "seed $seed" for seed in 1:((carries ? 5 : 20) * EFFORT)
        f, data = random_for_loop(seed, EXACT; carries)
        @test close_values(compiled(f, data), f(data))
    end
end

test_like_julia(
    [
        "an element times an array" => (x, i) -> map(y -> sum(x .* y), x),
        "an element in an inner sum" => (x, i) -> map(y -> sum(z -> z * y, x), x),
        "an element as an index" => (x, i) -> (map(k -> x[k], i), sum(k -> x[k, :], i)),
        "arrays from elements" => (x, i) -> map(k -> x[:, k], i),
        "an element as a flag" => (x, i) -> map(y -> when(() -> y, y > 0, 0.0), x),
        "a total in a closure" => (x, i) -> (s = 0.0; map(v -> s += v, x)),
        "a count in a closure" => (x, i) -> (k = Ref(0); sum(v -> (k[] += 1) * v, x)),
        "a list in a closure" => (x, i) -> (seen = Any[]; map(v -> length(push!(seen, v)) * v, x)),
        "a draw for each element" =>
            function (x, i)
                rng = Xoshiro(1)
                Random.seed!(2)
                return x .* (rand.() .< 0.5),
                    x .+ rand.(Ref(rng), Ref(1:9)),
                    map(v -> v * rand(1:9), x)
            end,
        "a growing join" => (x, i) -> mapreduce(k -> k .* x[:, 1], hcat, 1:40),
        "joins of many" =>
            (x, i) -> (
                reduce(vcat, [k .* x for k in 1:9]),
                reduce(hcat, [x[:, 1:(1 + k ÷ 5)] for k in 1:12]),
                stack([k .* x for k in 1:9]; dims = 2),
            ),
        "a buffer that is used again" =>
            function (x, i)
                buffer = zeros(20)
                return [(fill!(buffer, k); sum(buffer .* x[1])) for k in 1:10]
            end,
        "a buffer of traced numbers" =>
            function (x, i)
                out = zeros(eltype(x), 12)
                foreach(k -> out[k] += x[k] * x[13 - k], 1:12)
                return out
            end,
    ],
    whole(Xoshiro(1), Float64, 3, 4),
    [3, 1, 3, 2],
)

@testset "a broadcast draws for each element in turn" begin
    noisy(rng, x) = map(y -> y + rand(rng, Float64), x)
    @test compiled(noisy, CounterRNG(1), ones(9)) == noisy(CounterRNG(1), ones(9))
end

predator_prey(u, k) = [u[1] * (k[1] - k[2] * u[2]), u[2] * (k[3] * u[1] - k[4])]

function runge_kutta(u, k, h)
    a = predator_prey(u, k)
    b = predator_prey(u .+ h / 2 .* a, k)
    c = predator_prey(u .+ h / 2 .* b, k)
    return u .+ h / 6 .* (a .+ 2 .* b .+ 2 .* c .+ predator_prey(u .+ h .* c, k))
end

const RECURRENCES = [
    "Runge-Kutta by scan" =>
        function (k, steps)
            _, path = scan((u, _) -> (v = runge_kutta(u, k, 0.01); (v, v)), [1, 1], 1:steps)
            return sum(abs2, path .- 1)
        end,
    "Runge-Kutta by for" =>
        function (k, steps)
            u, total = [1.0, 1.0], 0
            for _ in 1:steps
                u = runge_kutta(u, k, 0.01)
                total += sum(abs2, u .- 1)
            end
            return total
        end,
    "a recurrent layer by scan" =>
        function (k, steps)
            (_, total), _ = scan((zeros(2), 0), sin.((1:2) .* (1:steps)')) do (h, total), x
                return (tanh.(reshape(k, 2, 2) * h ./ 5 .+ x), total + h[1]), nothing
            end
            return total
        end,
    "a recurrence of two steps back by for" =>
        function (k, steps)
            a, b = k[1], k[2]
            for t in 1:steps
                a, b = b, sin(k[3] * b - k[4] * a / 9 + cos(t)) / 2
            end
            return a + 2b
        end,
]

@testset "the size of $name doesn't grow with its steps" for (name, loss) in RECURRENCES
    k = [1.5, 1.0, 1.0, 3.0]
    test_gradients([name => (xs -> loss(xs[1], 200), Any[k])])
    counts = [operation_count(k -> gradient(y -> loss(y, steps), k), k) for steps in (200, 800)]
    @test counts[2] <= counts[1] + 20 < 1000
end

@testset "a function that unrolls too far is refused, at its line" begin
    function irregular(x)
        rng = Xoshiro(0)
        for _ in 1:22_000
            x = rand(rng, (sin, cos, tanh))(x) # the loop's line
        end
        return x
    end
    test_refused(() -> gradient(irregular, 1.0), r"over 20000 .*`scan`.*the loop's line"s)
end
