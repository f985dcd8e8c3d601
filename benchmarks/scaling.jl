# julia --project=julia benchmarks/scaling.jl SHAPE NODES...
#
# The Julia half of `scaling.py`. For each size it prints the graph's nodes, and then the seconds of
# this process's CPU time for tracing, for taking in Enzyme's derivative, and for planning.

using HotLoop
using HotLoop: Engine, IR, Tracer

const WIDTH, BATCH = 32, 64

new_layer() = (; weight = zeros(Float32, WIDTH, WIDTH), bias = zeros(Float32, WIDTH))
new_batch() = zeros(Float32, WIDTH, BATCH)

"One step of SGD on `loss(params, x)`."
function training(loss)
    return function (params, x, _)
        value, grads = value_and_gradient(p -> loss(p, x), params)
        return map_tree((p, g) -> p .- 0.01f0 .* g, params, grads), value
    end
end

"`count` layers, one after another."
function deep(count::Int)
    function loss(layers, x)
        for layer in layers
            x = tanh.(dense(layer, x))
        end
        return sum(abs2, x)
    end
    return training(loss), Any[new_layer() for _ in 1:count], new_batch()
end

"`count` layers side by side, each with a check."
function wide(count::Int)
    function layer_loss(layer, x)
        value = sum(abs2, tanh.(dense(layer, x)))
        check(isfinite(value), "a loss is not finite")
        return value
    end
    loss(layers, x) = sum(layer -> layer_loss(layer, x), layers)
    return training(loss), Any[new_layer() for _ in 1:count], new_batch()
end

const SHAPES = Dict("deep" => deep, "wide" => wide)

"`f()`, and the CPU seconds that it took. Enzyme's own are its child process's, and not counted."
function cpu_timed(f)
    GC.gc()
    start = ccall(:clock, Clong, ())
    result = f()
    return result, (ccall(:clock, Clong, ()) - start) / 1.0e6
end

function measure(shape, count::Int)
    step, state, batch = shape(count)
    (recorded, _), tracing = cpu_timed(() -> Tracer.record(step, state, batch, (;)))
    program, deriving = cpu_timed(() -> HotLoop.differentiate(recorded))
    _, planning = cpu_timed(() -> Engine.Plan(program; threads = 2))
    return length(IR.reachable(IR.roots(program))), tracing, deriving, planning
end

function main(name::String, sizes::Vector{Int})
    shape = SHAPES[name]
    # These also compile what the timed runs use.
    small, large = first(measure(shape, 20)), first(measure(shape, 40))
    for nodes in sizes
        count = round(Int, 20 + 20 * (nodes - small) / (large - small))
        println(join(measure(shape, count), " "))
        flush(stdout)
    end
end

isempty(ARGS) || main(ARGS[1], parse.(Int, ARGS[2:end]))
