function reduction_name(@nospecialize(op))::Symbol
    (op === (+) || op === Base.add_sum) && return :sum
    (op === (*) || op === Base.mul_prod) && return :prod
    (op === max || op === (|)) && return :maximum
    (op === min || op === (&)) && return :minimum
    throw(HotLoopError("A traced array can be reduced by +, *, max and min, but not by `$op`."))
end

is_differentiated(x::Node)::Bool = IR.is_float(x) &&
    any(node -> node.op === :variable, IR.reachable(Node[x]))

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
