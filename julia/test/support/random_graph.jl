# Random array programs as data, which `evaluate` runs on ordinary and on traced arrays alike.
# Every value has three axes. On whole numbers, all but the smooth steps are exact.

struct RandomGraph
    rng::Xoshiro
    type::DataType
    sizes::Vector{Int}
    "For each value: `nothing` if it is an input, or else a function and its arguments' positions."
    steps::Vector{Any}
    "Each value on the example inputs."
    values::Vector{Any}
end

const SMALL_SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33]
const LARGE_SIZES = [1, 3, 63, 64, 100, 129, 130, 200]
# Operands and lengths this small keep every sum of products below 2^24.
const MAX_OPERAND = 16
const MAX_LENGTH = 60_000

inputs_of(g) = findall(isnothing, g.steps)
dims_of(g, i) = size(g.values[i])

function input!(g, dims)
    push!(g.steps, nothing)
    return length(push!(g.values, whole(g.rng, g.type, dims...)))
end

function step!(f, g, args...)
    push!(g.steps, (f, collect(args)))
    return length(push!(g.values, f(g.values[collect(args)]...)))
end

wrapped(x) = x - 16 * round(x / 16)

function bounded!(g, i)
    return maximum(abs, g.values[i]) <= MAX_OPERAND ? i : step!(x -> wrapped.(x), g, i)
end

"Any value so far, more often a recent one."
pick!(g) = bounded!(g, maximum(rand(g.rng, eachindex(g.values), 2)))

with_axis(values, axis, value) = ntuple(i -> i == axis ? value : values[i], 3)
thinned(g, dims) = map(n -> rand(g.rng, Bool) ? n : 1, dims)

"A size for `axis` that keeps the array within `MAX_LENGTH`."
new_size(g, dims, axis) = min(rand(g.rng, g.sizes), MAX_LENGTH ÷ prod(with_axis(dims, axis, 1)))

"A value of size `dims`: an old one, a new input, or a transposed or reversed new input."
function operand!(g, dims)
    old, choice = findall(x -> size(x) == dims, g.values), rand(g.rng, 1:4)
    isempty(old) || rand(g.rng) < 0.2 || return bounded!(g, rand(g.rng, old))
    choice == 1 && return step!(x -> permutedims(x, (2, 1, 3)), g, input!(g, dims[[2, 1, 3]]))
    choice == 2 && return step!(x -> x[end:-1:1, 1:1:end, 1:1:end], g, input!(g, dims))
    return input!(g, dims)
end

number!(g) = operand!(g, (1, 1, 1))
gated(x, y) = ifelse(x <= 0, zero(y), y)
ids_from(x, count) = mod.(trunc.(Int64, vec(x)) .* 37 .+ eachindex(vec(x)) .÷ 2, count) .+ 1

function add_elementwise!(g, x)
    f = rand(g.rng, Any[+, -, *, max, min, gated])
    args = shuffle(
        g.rng,
        [x, operand!(g, rand(g.rng, Bool) ? dims_of(g, x) : thinned(g, dims_of(g, x)))],
    )
    return step!((a, b) -> f.(a, b), g, args...)
end

function add_unary!(g, x)
    f = rand(g.rng, Any[-, relu, abs])
    return step!(a -> f.(a), g, x)
end

function add_smooth!(g, x)
    f = rand(g.rng, Any[tanh, sigmoid, sin, softplus, gelu])
    return step!(a -> f.(a), g, x)
end

function add_blend!(g, x)
    f = rand(g.rng, Any[identity, y -> y .* y])
    other = operand!(g, thinned(g, dims_of(g, x)))
    return step!((a, x, b, y) -> a .* x .+ b .* f(y), g, number!(g), x, number!(g), other)
end

function add_product!(g, a)
    m, k, batch = dims_of(g, a)
    n = new_size(g, (max(m, k), 1, batch), 2)
    result = step!(batched_product, g, a, operand!(g, (k, n, batch)))
    extra() = operand!(g, thinned(g, (m, n, batch)))
    rand(g.rng) < 0.4 && (result = step!((c, bias) -> c .+ bias, g, result, extra()))
    rand(g.rng) < 0.3 && (result = step!(c -> relu.(c), g, result))
    rand(g.rng) < 0.2 && (result = step!((c, gate) -> gated.(gate, c), g, result, extra()))
    return result
end

function add_reduction!(g, x)
    f, dims = rand(g.rng, Any[sum, sum, maximum, minimum]), unique(rand(g.rng, 1:3, 2))
    return step!(a -> f(a; dims), g, x)
end

function add_permutation!(g, x)
    order = rand(g.rng, Bool) ? (2, 1, 3) : Tuple(randperm(g.rng, 3))
    return step!(a -> permutedims(a, order), g, x)
end

function add_reshape!(g, x)
    dims = dims_of(g, x)[randperm(g.rng, 3)]
    return step!(a -> reshape(a, dims), g, x)
end

function add_slice!(g, x)
    ranges = map(dims_of(g, x)) do n
        low, high = rand(g.rng, Bool) ? (1, n) : extrema(rand(g.rng, 1:n, 2))
        rand(g.rng, [low:1:high, low:1:high, low:2:high, high:-1:low, high:-3:low])
    end
    return step!(a -> a[ranges...], g, x)
end

function add_join!(g, x)
    dims, axis = dims_of(g, x), rand(g.rng, 1:3)
    2prod(dims) > MAX_LENGTH && return x
    other = operand!(g, with_axis(dims, axis, rand(g.rng, [1, dims[axis]])))
    return step!((a, b) -> cat(a, b; dims = axis), g, shuffle(g.rng, [x, other])...)
end

function add_gather!(g, x)
    dims, axis = dims_of(g, x), rand(g.rng, 1:3)
    return step!(g, x, operand!(g, (new_size(g, dims, axis), 1, 1))) do a, ids
        a[with_axis((:, :, :), axis, ids_from(ids, dims[axis]))...]
    end
end

function add_scatter_add!(g, x)
    dims, dense = dims_of(g, x), rand(g.rng, Bool)
    count = new_size(g, dims, 3)
    args = x, operand!(g, (count, 1, 1)), operand!(g, with_axis(dims, 3, count)), number!(g)
    return step!(g, args...) do table, source, values, rate
        ids = ids_from(source, dims[3])
        dense || return scatter_add(table, ids, values)
        return table .- rate .* scatter_add(zero(table), ids, values)
    end
end

function add_scatter!(g, x)
    dims = dims_of(g, x)
    ids = operand!(g, (new_size(g, dims, 3), 1, 1))
    return step!(g, x, ids, operand!(g, dims)) do table, source, values
        columns = ids_from(source, dims[3])
        scatter(table, columns, values[:, :, columns])
    end
end

"A step that `evaluate` runs with `when`."
branch(flag, yes, no) = flag[1] > 0 ? yes : no

function add_branch!(g, x)
    flag = number!(g)
    yes = rand(g.rng, [DIFFERENTIABLE; add_branch!])(g, x)
    return step!(branch, g, flag, yes, operand!(g, dims_of(g, yes)))
end

function add_check!(g, x)
    message, forbidden = "check $(length(g.steps))", rand(g.rng, -4:4)
    step!(
        (a, flag) -> (is_example(a, g) || check(flag .!= forbidden, message); a),
        g,
        x,
        number!(g),
    )
end

is_example(x, g) = any(value -> value === x, g.values)

const DIFFERENTIABLE = Any[
    add_elementwise!,
    add_elementwise!,
    add_elementwise!,
    add_unary!,
    add_blend!,
    add_product!,
    add_product!,
    add_reduction!,
    add_permutation!,
    add_reshape!,
    add_slice!,
    add_join!,
    add_gather!,
    add_scatter_add!,
]
const EXACT = Any[DIFFERENTIABLE; add_scatter!; add_branch!]

function RandomGraph(seed, type, sizes, kinds, count)
    g = RandomGraph(Xoshiro(seed), type, sizes, Any[], Any[])
    dims = (rand(g.rng, sizes), rand(g.rng, sizes), 1)
    input!(g, rand(g.rng, Bool) ? dims : with_axis(dims, 3, new_size(g, dims, 3)))
    foreach(_ -> rand(g.rng, kinds)(g, pick!(g)), 1:count)
    return g
end

"The values that nothing uses, and a few others."
function outputs_of(g)
    used = Int[arg for step in g.steps if step !== nothing for arg in step[2]]
    return [setdiff(eachindex(g.steps), used); rand(g.rng, eachindex(g.steps), 2)]
end

"The values at positions `wanted`. `watch` sees each value that is computed."
function evaluate(g, inputs, wanted; watch = identity)
    function value(known, i)
        haskey(known, i) && return known[i]
        f, args = g.steps[i]
        f === branch || return known[i] = watch(f(Any[value(known, arg) for arg in args]...))
        flag, no = value(known, args[1])[1] > 0, value(known, args[3])
        return known[i] = when(() -> value(copy(known), args[2]), flag, no)
    end
    given = Dict{Int, Any}(zip(inputs_of(g), inputs))
    return Any[value(given, i) for i in wanted]
end

fractional(rng, arrays) = Any[randn(rng, eltype(x), size(x)) for x in arrays]
