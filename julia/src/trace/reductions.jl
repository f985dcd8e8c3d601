# Base's reductions on traced arrays, and softmax.

function reduction_name(@nospecialize(op))::Symbol
    (op === (+) || op === Base.add_sum) && return :sum
    (op === (*) || op === Base.mul_prod) && return :prod
    (op === max || op === (|)) && return :maximum
    (op === min || op === (&)) && return :minimum
    throw(HotLoopError("A traced array can be reduced by +, *, max and min, but not by `$op`."))
end

"""
Whether a gradient may flow through `x`. In a loop's body that is not known yet, since a carried
value can come to depend on a variable in a later iteration.
"""
function is_differentiated(x::Node)::Bool
    scopes = current_trace().scopes
    outermost = findfirst(==(:gradient), scopes)
    IR.is_float(x) && outermost !== nothing || return false
    :loop in scopes[outermost:end] && return true
    return any(node -> node.op === :variable, IR.reachable(Node[x]))
end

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
    is_differentiated(x) || return value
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

function reduced(op::Symbol, @nospecialize(x::TracedArray), @nospecialize(dims))
    axes = dims === (:) ? collect(1:ndims(x)) : Int[dims...]
    node = x.node
    if op === :prod && is_differentiated(node)
        node = foldl(product_along, axes; init = node)
    elseif op === :sum || op === :prod
        node = IR.reduce_along(op, IR.is_float(node) ? node : IR.convert_to(node, Int64), axes)
    elseif node.type === Bool
        node = IR.convert_to(extreme(op, IR.convert_to(node, Int32), axes), Bool)
    else
        node = extreme(op, node, axes)
    end
    return traced(node, dims === (:) ? Int[] : IR.at_rank(node.dims, ndims(x)))
end

function Base.mapreduce(f, op, x::TracedArray; dims = :, init = nothing)
    values = f.(x)
    if (op === (&) || op === (|)) && values.node.type !== Bool
        throw(HotLoopError("A traced array can be reduced by `$op` only if it holds Bools."))
    end
    result = reduced(reduction_name(op), values, dims)
    return init === nothing || init isa Base._InitialValue ? result : op.(init, result)
end

for (name, op) in (:any => :|, :all => :&, :count => :+)
    @eval Base.$name(f::Function, x::TracedArray; dims = :) = mapreduce(f, $op, x; dims)
    @eval Base.$name(x::TracedArray; dims = :) = $name(identity, x; dims)
end

function composite_along(op::Symbol, @nospecialize(x::TracedArray), axis::Integer)
    return traced(IR.make(IR.draft(op, Node[float.(x).node]; attrs = Int[axis])), shape(x))
end

"""
    softmax(x; dims = 1)

`exp.(x) ./ sum(exp, x; dims)` along the one axis `dims`, without overflow. It is not exported,
since NNlib exports the same name.

    HotLoop.softmax([0.0, log(3)])  # [0.25, 0.75]
"""
function softmax(x::AbstractArray; dims::Integer = 1)
    x isa TracedArray && return composite_along(:softmax, x, dims)
    weights = exp.(x .- maximum(x; dims))
    return weights ./ sum(weights; dims)
end

"""
    logsoftmax(x; dims = 1)

The logarithm of [`softmax`](@ref), which stays finite where that rounds to zero.

    HotLoop.logsoftmax([0.0, -1000.0])  # [0.0, -1000.0]
"""
function logsoftmax(x::AbstractArray; dims::Integer = 1)
    x isa TracedArray && return composite_along(:log_softmax, x, dims)
    shifted = x .- maximum(x; dims)
    return shifted .- log.(sum(exp, shifted; dims))
end
