# Indexing. Integers and ranges become slices. Ids become gathers and scatters, with a bounds check.

"Ids from 0, with a check that stops the step if one is out of range."
function checked_ids(@nospecialize(ids), count::Int)::Node
    require_single(ids)
    node = node_of(ids)
    if !(node.type in IR.INTEGERS)
        reason = node.type === Bool ?
            "its result's size would vary. Use `ifelse.`" :
            "ids are integers"
        throw(HotLoopError("A traced $(node.type) can't be an index: $reason."))
    end
    node = IR.apply(:subtract, IR.convert_to(IR.reshape_to(node, [length(node)]), Int64), 1)
    from_zero = number(node)
    check((0 <= from_zero) & (from_zero < count), "an index is outside 1:$count")
    return node
end

"The elements of `x` at `ids` along one axis."
function take(x::Node, axis::Int, ids::Node)::Node
    rank = max(axis, length(x.dims))
    order = Int[filter(!=(axis), 1:rank); axis]
    others = Int[size(x, other) for other in order[1:(end - 1)]]
    table = IR.reshape_to(IR.permute(x, order), [prod(others), size(x, axis)])
    return IR.permute(
        IR.reshape_to(IR.gather(table, ids), Int[others; length(ids)]),
        invperm(order),
    )
end

function index_into(node::Node, dims::Shape, indices::Vector{Any})
    if length(indices) == 1
        dims = [prod(dims)]
    elseif any(>(1), dims[(length(indices) + 1):end])
        throw(DimensionMismatch("$(length(indices)) indices for an array of size $(Tuple(dims))"))
    end
    node, result = IR.reshape_to(node, dims), Int[]
    # Ranges go first, so that ids read no more than is asked for.
    for (axis, index) in enumerate(indices)
        count = IR.extent(dims, axis)
        index isa Colon && (index = 1:count)
        if !(index isa Traced)
            checkbounds(1:count, index)
            eltype(index) === Bool && (index = findall(vec(index)))
            isempty(index) && throw(HotLoopError("Empty arrays can't be traced."))
        end
        append!(result, shape(index))
        if index isa Union{Integer, AbstractRange{<:Integer}}
            stride = index isa Integer ? 1 : Int(step(index))
            node = IR.slice(node, axis, Int(first(index)) - 1, length(index), stride)
            index = nothing
        end
        indices[axis] = index
    end
    for (axis, index) in enumerate(indices)
        index === nothing || (node = take(node, axis, checked_ids(index, IR.extent(dims, axis))))
    end
    return traced(node, result)
end

function Base.getindex(x::TracedArray, @nospecialize(indices...))
    flat = Any[]
    for index in indices
        index isa CartesianIndex ? append!(flat, Tuple(index)) : push!(flat, index)
    end
    return index_into(x.node, shape(x), flat)
end

Base.view(x::TracedArray, indices...) = x[indices...]
Base.getindex(x::Array{<:Real}, ids::Traced) = index_into(node_of(x), shape(x), Any[ids])
Base.getindex(x::Matrix{<:Real}, ::Colon, ids::Traced) = index_into(
    node_of(x),
    shape(x),
    Any[:, ids],
)

function scattered(op::Symbol, @nospecialize(table), @nospecialize(ids), @nospecialize(values))
    expected = (size(table)[1:(end - 1)]..., length(ids))
    if size(values) != expected
        throw(DimensionMismatch("the values have size $(size(values)), but the ids need $expected"))
    end
    count = size(table)[end]
    if !(table isa Traced || ids isa Traced || values isa Traced)
        result = reshape(copy(table), :, count)
        for (id, column) in zip(ids, eachcol(reshape(values, :, length(ids))))
            result[:, id] = op === :scatter ? column : result[:, id] + column
        end
        return reshape(result, size(table))
    end
    rows = length(table) ÷ count
    matrix = IR.reshape_to(node_of(table), [rows, count])
    columns = IR.reshape_to(IR.convert_to(node_of(values), matrix.type), [rows, length(ids)])
    return traced(IR.scatter(op, matrix, checked_ids(ids, count), columns), shape(table))
end

"""
    scatter_add(table, ids, values)

`table` with each slice of `values` added at `ids` along the last axis. Repeated ids add up. When
the result replaces a state, only those slices are touched.

    scatter_add(zeros(3), [3, 1, 3], [1.0, 2.0, 4.0])  # [2.0, 0.0, 5.0]
"""
function scatter_add(table::AbstractArray, ids::AbstractVector, values::AbstractArray)
    return scattered(:scatter_add, table, ids, values)
end

"""
    scatter(table, ids, values)

Like [`scatter_add`](@ref), but the values replace the old ones. Give repeated ids equal values.

    scatter(ones(3), [3, 1], [5.0, 7.0])  # [7.0, 1.0, 5.0]
"""
function scatter(table::AbstractArray, ids::AbstractVector, values::AbstractArray)
    return scattered(:scatter, table, ids, values)
end

"""
    first_position(ids)

For each id, the first position that holds the same one: `[7, 3, 7]` gives `[1, 2, 1]`.
"""
first_position(ids::AbstractVector{<:Integer}) = Int.(indexin(ids, ids))
function first_position(ids::TracedArray{<:Integer, 1})
    return traced(IR.first_position(IR.convert_to(ids.node, Int64)), shape(ids)) .+ 1
end

"""
    positions(like, n)

`1:n`. If `like` is traced the result is too, and is computed where it is used, not stored.
"""
positions(_, n::Int) = 1:n
positions(like::Traced, n::Int) = traced(IR.iota(like.node.graph, [n]), [n]) .+ 1
