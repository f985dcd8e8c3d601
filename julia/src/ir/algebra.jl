# Constructors of products, reductions and indexing by ids.

"`(m, k, batch) × (k, n, batch) → (m, n, batch)`."
matmul(a::Node, b::Node)::Node = add(draft(:matmul, Node[a, b]))

"A convolution, whose axes and `attrs` are described in `operations/convolution.jl`."
convolution(x::Node, w::Node, attrs::Vector{Int})::Node = add(draft(:convolution, [x, w]; attrs))

"The first run of neighbouring axes of `x` that are among `axes`, without those of size 1."
function first_run(x::Node, axes::Vector{Int})::Vector{Int}
    run = Int[]
    for (axis, n) in enumerate(x.dims)
        n == 1 && continue
        axis in axes ? push!(run, axis) : isempty(run) || break
    end
    return run
end

"""
Apply one of `REDUCTIONS` along `axes`, which keep size 1. Each node made reduces one run of
neighbouring axes, so a back end sees only `(inner, reduced, outer)`.
"""
function reduce_along(op::Symbol, x::Node, axes::Vector{Int})::Node
    run = first_run(x, axes)
    return isempty(run) ? x : reduce_along(op, add(draft(op, Node[x]; attrs = run)), axes)
end

"Columns `ids` of a matrix. An id out of range reads the nearest column."
gather(table::Node, ids::Node)::Node = add(draft(:gather, Node[table, ids]))

"""
`table` with `columns` added to (`:scatter_add`) or put in place of (`:scatter`) those at `ids`.
An id out of range changes nothing.
"""
function scatter(op::Symbol, table::Node, ids::Node, columns::Node)::Node
    return add(draft(op, Node[table, ids, columns]))
end

"For each element of a vector of ids, the first position that holds the same id."
first_position(ids::Node)::Node = add(draft(:first_position, Node[ids]))
