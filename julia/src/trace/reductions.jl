# Base's reductions on traced arrays, and softmax.

function reduction_name(@nospecialize(op))::Symbol
    (op === (+) || op === Base.add_sum) && return :sum
    (op === (*) || op === Base.mul_prod) && return :prod
    (op === max || op === (|)) && return :maximum
    (op === min || op === (&)) && return :minimum
    throw(HotLoopError("A traced array can be reduced by +, *, max and min, but not by `$op`."))
end

"Whether a gradient may flow through an entry that is recorded now."
is_differentiated(t::Trace, id::Id)::Bool = :gradient in t.scopes && is_float(t, id)

"A product by halves. Enzyme's rule for the reduction divides by each factor, which fails at zero."
function product_along(x::Node, axis::Int)::Node
    half, odd = divrem(size(x, axis), 2)
    half == 0 && return x
    pairs = IR.apply(:multiply, IR.slice(x, axis, 0, half), IR.slice(x, axis, half, half))
    result = product_along(pairs, axis)
    return odd == 0 ? result : IR.apply(:multiply, result, IR.slice(x, axis, 2half, 1))
end

"An extreme whose gradient is shared evenly among ties, as in torch's `amax`."
function extreme(op::Symbol, x::Node, axes::Vector{Int})::Node
    value = IR.reduce_along(op, IR.stop_gradient(x), axes)
    chosen = IR.apply(:equal, x, value)
    finite = IR.apply(:equal, IR.apply(:subtract, value, value), 0)
    # Zero, but for its gradient.
    offsets = IR.select(
        IR.apply(:and, chosen, finite),
        IR.apply(:subtract, x, value),
        IR.constant(x.graph, x.type, 0),
    )
    ties = IR.reduce_along(:sum, IR.convert_to(chosen, x.type), axes)
    return IR.apply(:add, value, IR.apply(:divide, IR.reduce_along(:sum, offsets, axes), ties))
end

function reduced(op::Symbol, x::Node, axes::Vector{Int}, differentiated::Bool)::Node
    if op === :prod && differentiated
        return foldl(product_along, axes; init = x)
    elseif op === :sum || op === :prod
        return IR.reduce_along(op, IR.is_float(x) ? x : IR.convert_to(x, Int64), axes)
    elseif x.type === Bool
        return IR.convert_to(IR.reduce_along(op, IR.convert_to(x, Int32), axes), Bool)
    end
    return differentiated ? extreme(op, x, axes) : IR.reduce_along(op, x, axes)
end

"Whether all of an array's flags hold."
function all_of(flags::Node)::Node
    return length(flags) == 1 ?
        flags :
        reduced(:minimum, flags, collect(eachindex(flags.dims)), false)
end

function reduced_axes(@nospecialize(x), @nospecialize(dims))::Vector{Int}
    return dims === (:) ? collect(1:(ndims(x)::Int)) : unique!(Int[dims...])
end

Base.@nospecializeinfer function reduce_traced(
    @nospecialize(f),
    @nospecialize(op),
    @nospecialize(x),
    @nospecialize(dims),
    @nospecialize(init),
)
    values, has_init = f === identity ? x : f.(x), !(init isa Union{Nothing, Base._InitialValue})
    if !(values isa TracedArray)
        return has_init ? reduce(op, values; dims, init) : reduce(op, values; dims)
    end
    t, name, axes = current_trace(), reduction_name(op), reduced_axes(values, dims)
    id = id_of(t, values)::Id
    if (op === (&) || op === (|)) && type_of(t, id) !== Bool
        throw(HotLoopError("A traced array can be reduced by `$op` only if it holds Bools."))
    end
    differentiated, rank = is_differentiated(t, id), dims === (:) ? 0 : ndims(values)::Int
    result = applied(name, Int[axes; differentiated], rank, (id,)) do nodes
        return reduced(name, nodes[1], axes, differentiated)
    end
    return has_init ? op.(init, result) : result
end

function Base.mapreduce(
    @nospecialize(f),
    @nospecialize(op),
    x::TracedArray;
    dims = :,
    init = nothing,
)
    return reduce_traced(f, op, x, dims, init)
end

Base.extrema(x::TracedArray) = minimum(x), maximum(x)

for (name, op) in (:any => :|, :all => :&, :count => :+)
    @eval Base.$name(f::Function, x::TracedArray; dims = :) = mapreduce(f, $op, x; dims)
    @eval Base.$name(x::TracedArray; dims = :) = $name(identity, x; dims)
end

function composite_along(op::Symbol, @nospecialize(x::TracedArray), axis::Integer)
    attrs = Int[axis]
    return applied_to(node -> IR.make(IR.draft(op, [node]; attrs)), op, attrs, float.(x))
end

"""
    softmax(x; dims = 1)

`exp.(x) ./ sum(exp, x; dims)` along the one axis `dims`, without overflow. It is not exported,
since NNlib exports the same name.

    HotLoop.softmax([0.0, log(3)])  # [0.25, 0.75]
"""
function softmax(x::AbstractArray; dims::Integer = 1)
    is_symbolic(x) && return composite_along(:softmax, as_traced(x), dims)
    weights = exp.(x .- maximum(x; dims))
    return weights ./ sum(weights; dims)
end

"""
    logsoftmax(x; dims = 1)

The logarithm of [`softmax`](@ref), which stays finite where that rounds to zero.

    HotLoop.logsoftmax([0.0, -1000.0])  # [0.0, -1000.0]
"""
function logsoftmax(x::AbstractArray; dims::Integer = 1)
    is_symbolic(x) && return composite_along(:log_softmax, as_traced(x), dims)
    shifted = x .- maximum(x; dims)
    return shifted .- log.(sum(exp, shifted; dims))
end
