# Constructors of the operations that move elements without computing. Each drops a move that
# changes nothing, and merges with a move of its own kind below it.

"Whether an array of size `from` can be broadcast to size `to`."
function broadcasts_to(from::Shape, to::Shape)::Bool
    return all(axis -> from[axis] == 1 || from[axis] == extent(to, axis), eachindex(from))
end

function check_broadcast(x::Node, dims::Shape)::Nothing
    broadcasts_to(x.dims, dims) && return nothing
    throw(DimensionMismatch("cannot broadcast size $(Tuple(x.dims)) to $(Tuple(dims))"))
end

function check_reshape(x::Node, dims::Shape)::Nothing
    length(x) == prod(dims) && return nothing
    throw(DimensionMismatch("cannot reshape size $(Tuple(x.dims)) to $(Tuple(dims))"))
end

function broadcast_to(x::Node, dims::Shape)::Node
    x.dims == trimmed(dims) && return x
    check_broadcast(x, dims)
    return add(draft(:broadcast, Node[unbroadcast(x)]; dims))
end

"Whether all elements are known to be one value."
is_uniform(x::Node)::Bool = length(unbroadcast(x)) == 1

function reshape_to(x::Node, dims::Shape)::Node
    check_reshape(x, dims)
    x.dims == trimmed(dims) && return x
    is_uniform(x) && return broadcast_to(unbroadcast(x), dims)
    x.op === :reshape && return reshape_to(x.args[1], dims)
    x.op === :iota && return iota(x.graph, dims)
    return add(draft(:reshape, Node[x]; dims))
end

"Axis `i` of the result is axis `order[i]` of `x`."
function permute(x::Node, order::Vector{Int})::Node
    order = Int[order; (length(order) + 1):length(x.dims)]
    dims = Int[size(x, axis) for axis in order]
    if is_uniform(x) || issorted(Int[axis for axis in order if size(x, axis) > 1])
        return reshape_to(x, dims)
    end
    if x.op === :permute
        inner = Int[x.attrs; (length(x.attrs) + 1):length(order)]
        return permute(x.args[1], inner[Int[order; (length(order) + 1):length(inner)]])
    end
    return add(draft(:permute, Node[x]; attrs = order[1:findlast(order .!= eachindex(order))]))
end

transposed(x::Node)::Node = permute(x, [2, 1])

"A window's first index (from 0) and step, along one axis. Steps may be negative."
window_start(x::Node, axis::Int)::Int = get(x.attrs, 2axis - 1, 0)
window_step(x::Node, axis::Int)::Int = get(x.attrs, 2axis, 1)

function window_attrs(starts::Vector{Int}, steps::Vector{Int}, dims::Shape, rank::Int)::Vector{Int}
    attrs = Int[]
    for axis in 1:rank
        push!(attrs, get(starts, axis, 0), extent(dims, axis) == 1 ? 1 : get(steps, axis, 1))
    end
    return attrs
end

"The window of `x` with the given starts, steps and size."
function slice(x::Node, starts::Vector{Int}, steps::Vector{Int}, dims::Shape)::Node
    attrs = window_attrs(starts, steps, dims, length(x.dims))
    trimmed(dims) == x.dims && all(==(1), attrs[2:2:end]) && return x
    is_uniform(x) && return broadcast_to(unbroadcast(x), dims)
    return add(draft(:slice, Node[x]; dims, attrs))
end

"The `count` elements from `start` (from 0) along one axis."
function slice(x::Node, axis::Int, start::Int, count::Int, step::Int = 1)::Node
    dims = at_rank(x.dims, max(axis, length(x.dims)))
    starts, steps = zero(dims), ones(Int, length(dims))
    starts[axis], steps[axis], dims[axis] = start, step, count
    return slice(x, starts, steps, dims)
end

"Zeros of size `dims`, with `x` in the window at `starts`. Steps are positive."
function pad(x::Node, starts::Vector{Int}, steps::Vector{Int}, dims::Shape)::Node
    trimmed(dims) == x.dims && return x
    attrs = window_attrs(starts, steps, x.dims, length(trimmed(dims)))
    return add(draft(:pad, Node[x]; dims, attrs))
end

"`parts`, end to end along `axis`."
function concatenate(parts::Vector{Node}, axis::Int)::Node
    return length(parts) == 1 ? parts[1] : add(draft(:concatenate, parts; attrs = [axis]))
end
