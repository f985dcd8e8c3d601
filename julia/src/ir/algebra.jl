# Products, reductions and indexing by ids.

"`(m, k, batch) × (k, n, batch) → (m, n, batch)`."
function matmul(a::Node, b::Node)::Node
    if size(a, 2) != size(b, 1) || size(a, 3) != size(b, 3)
        throw(DimensionMismatch("cannot multiply sizes $(Tuple(a.dims)) and $(Tuple(b.dims))"))
    end
    return intern(a.graph, :matmul, Node[a, b], a.type, [size(a, 1), size(b, 2), size(a, 3)])
end

"""
Apply one of `REDUCTIONS` along `axes`, which keep size 1. Each node made reduces one run of
neighbouring axes, so a back end sees only `(inner, reduced, outer)`.
"""
function reduce_along(op::Symbol, x::Node, axes::Vector{Int})::Node
    first_axis = findfirst(axis -> axis in axes && x.dims[axis] > 1, eachindex(x.dims))
    first_axis === nothing && return x
    dims = copy(x.dims)
    for axis in first_axis:length(dims)
        axis in axes || dims[axis] == 1 || break
        dims[axis] = 1
    end
    return reduce_along(op, intern(x.graph, op, Node[x], x.type, dims), axes)
end

reduced_axes(node::Node)::Vector{Int} = Int[
    axis
    for (axis, n) in enumerate(node.args[1].dims)
    if n != size(node, axis)
]

"Columns `ids` of a matrix. An id out of range reads the nearest column."
function gather(table::Node, ids::Node)::Node
    return intern(table.graph, :gather, Node[table, ids], table.type, [size(table, 1), length(ids)])
end

"""
`table` with `columns` added to (`:scatter_add`) or put in place of (`:scatter`) those at `ids`.
An id out of range changes nothing.
"""
function scatter(op::Symbol, table::Node, ids::Node, columns::Node)::Node
    return intern(table.graph, op, Node[table, ids, columns], table.type, table.dims)
end

"For each element of a vector of ids, the first position that holds the same id."
first_position(ids::Node)::Node = intern(ids.graph, :first_position, Node[ids], Int64, ids.dims)
