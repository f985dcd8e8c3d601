# julia --project=julia benchmarks/per_example.jl FORM captured|arguments COUNT
# julia --project=julia benchmarks/per_example.jl RECURRENCE STEPS
#
# The Julia half of `per_example.py`, which says what is printed.

using HotLoop
using LinearAlgebra: dot
using Statistics: mean

const ROWS = 100_277

function pair_loss(w, c, y)
    p = 1 / (1 + exp(-dot(w, c)))
    return -(y * log(p) + (1 - y) * log(1 - p))
end

generator((W, C), is, js, ys) = mean(
    pair_loss(W[i, :], C[j, :], y)
    for (i, j, y) in zip(is, js, ys)
)

function comprehension((W, C), is, js, ys)
    return mean([pair_loss(W[is[k], :], C[js[k], :], ys[k]) for k in eachindex(ys)])
end

mapped((W, C), is, js, ys) = mean(map((i, j, y) -> pair_loss(W[i, :], C[j, :], y), is, js, ys))

function broadcast_over_zip((W, C), is, js, ys)
    return mean((((i, j, y),) -> pair_loss(W[i, :], C[j, :], y)).(zip(is, js, ys)))
end

rows((W, C), is, js, ys) = mean(pair_loss.(eachrow(W)[is], eachrow(C)[js], ys))

function for_loop((W, C), is, js, ys)
    total = 0.0f0
    @inbounds @views for k in eachindex(ys)
        @fastmath total += pair_loss(W[is[k], :], C[js[k], :], ys[k])
    end
    return total / length(ys)
end

function flat_vector(θ, is, js, ys)
    tables = reshape(θ[1:(2ROWS)], ROWS, 2), reshape(θ[(2ROWS + 1):end], ROWS, 2)
    return generator(tables, is, js, ys)
end

"The median microseconds of a call, over rounds that are long enough to hold their collections."
function microseconds(f, args...)
    rounds = [@elapsed(foreach(_ -> f(args...), 1:200)) for _ in 1:9]
    return sort(rounds)[5] / 200 * 1.0e6
end

function time_form(loss, are_arguments::Bool, count::Int)
    table(shift) = Float32[((7919i + shift) % 1000) / 1000 - 0.5 for i in 1:(2ROWS)]
    params = loss === flat_vector ?
        [table(0); table(1)] :
        (reshape(table(0), ROWS, 2), reshape(table(1), ROWS, 2))
    data = rand(1:ROWS, count), rand(1:ROWS, count), Float32.(rand(Bool, count))
    slopes(params, data...) = gradient(p -> loss(p, data...), params)
    call() = are_arguments ?
        compile(slopes, params, data...)(params, data...) :
        slopes(params, data...)
    first = @elapsed Base.invokelatest(call)
    println(time())
    data = map(reverse, data)
    again = sort([@elapsed(call()) for _ in 1:5])[3]
    compiled = are_arguments ?
        compile(slopes, params, data...) :
        compile(p -> slopes(p, data...), params)
    args = are_arguments ? (params, data...) : (params,)
    into = compiled(args...)
    calls = microseconds(compiled, args...), microseconds(() -> compiled(args...; into))
    return println(join((first, again, calls...), " "))
end

field(u, k) = [u[1] * (k[1] - k[2] * u[2]), u[2] * (k[3] * u[1] - k[4])]

function runge_kutta_step(u, k, h = 0.01)
    a = field(u, k)
    b = field(u .+ h / 2 .* a, k)
    c = field(u .+ h / 2 .* b, k)
    return u .+ h / 6 .* (a .+ 2 .* b .+ 2 .* c .+ field(u .+ h .* c, k))
end

function runge_kutta(steps::Int)
    misfit(k) = sum(abs2, scan((u, _) -> (runge_kutta_step(u, k), u), [1.0, 1.0], 1:steps)[2] .- 1)
    return misfit, [1.5, 1.0, 1.0, 3.0]
end

function runge_kutta_by_for(steps::Int)
    function misfit(k)
        u, total = [1.0, 1.0], 0.0
        for _ in 1:steps
            u = runge_kutta_step(u, k)
            total += sum(abs2, u .- 1)
        end
        return total
    end
    return misfit, [1.5, 1.0, 1.0, 3.0]
end

function recurrent_network(steps::Int)
    xs = rand(Float32, 8, 16, steps)
    function loss((recurrent, input))
        h, _ = scan(
            (h, x) -> (tanh.(recurrent * h .+ input * x), nothing),
            zeros(Float32, 32, 16),
            xs,
        )
        return sum(abs2, h)
    end
    return loss, (rand(Float32, 32, 32) ./ 32, rand(Float32, 32, 8))
end

if length(ARGS) == 3
    time_form(getglobal(Main, Symbol(ARGS[1])), ARGS[2] == "arguments", parse(Int, ARGS[3]))
elseif length(ARGS) == 2
    gradient(getglobal(Main, Symbol(ARGS[1]))(parse(Int, ARGS[2]))...)
    println(time())
end
