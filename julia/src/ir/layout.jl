# Operations that move elements without computing.

function broadcast_to(x::Node, dims::Shape)::Node
    x.dims == trimmed(dims) && return x
    if length(x.dims) > length(dims) || any(((n, m),) -> n != 1 && n != m, zip(x.dims, dims))
        throw(DimensionMismatch("cannot broadcast size $(Tuple(x.dims)) to $(Tuple(dims))"))
    end
    return intern(x.graph, :broadcast, Node[unbroadcast(x)], x.type, dims)
end

is_uniform(x::Node)::Bool = length(unbroadcast(x)) == 1

function reshape_to(x::Node, dims::Shape)::Node
    if length(x) != prod(dims)
        throw(DimensionMismatch("cannot reshape size $(Tuple(x.dims)) to $(Tuple(dims))"))
    end
    x.dims == trimmed(dims) && return x
    is_uniform(x) && return broadcast_to(unbroadcast(x), dims)
    x.op === :reshape && return reshape_to(x.args[1], dims)
    x.op === :iota && return iota(x.graph, dims)
    return intern(x.graph, :reshape, Node[x], x.type, dims)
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
    return intern(
        x.graph,
        :permute,
        Node[x],
        x.type,
        dims,
        order[1:findlast(order .!= eachindex(order))],
    )
end

transposed(x::Node)::Node = permute(x, [2, 1])

"A window's first index (from 0) and step, along one axis. Steps may be negative."
window_start(x::Node, axis::Int)::Int = get(x.attrs, 2axis - 1, 0)
window_step(x::Node, axis::Int)::Int = get(x.attrs, 2axis, 1)

function window_attrs(starts::Vector{Int}, steps::Vector{Int}, dims::Shape, rank::Int)::Vector{Int}
    attrs = Int[]
    for axis in 1:rank
        push!(attrs, get(starts, axis, 0), extent(dims, axis) == 1 ? 1 : steps[axis])
    end
    return attrs
end

"The window of `x` with the given starts, steps and size."
function slice(x::Node, starts::Vector{Int}, steps::Vector{Int}, dims::Shape)::Node
    attrs = window_attrs(starts, steps, dims, length(x.dims))
    trimmed(dims) == x.dims && all(==(1), attrs[2:2:end]) && return x
    is_uniform(x) && return broadcast_to(unbroadcast(x), dims)
    return intern(x.graph, :slice, Node[x], x.type, dims, attrs)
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
    return intern(x.graph, :pad, Node[x], x.type, dims, attrs)
end

function concatenate(parts::Vector{Node}, axis::Int)::Node
    length(parts) == 1 && return parts[1]
    dims = at_rank(parts[1].dims, max(axis, maximum(part -> length(part.dims), parts)))
    if any(size(part, i) != dims[i] for part in parts for i in eachindex(dims) if i != axis)
        shapes = join((Tuple(part.dims) for part in parts), " and ")
        throw(DimensionMismatch("cannot join sizes $shapes along dimension $axis"))
    end
    dims[axis] = sum(part -> size(part, axis), parts)
    return intern(parts[1].graph, :concatenate, parts, parts[1].type, dims, [axis])
end
