# Writing columns by id.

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
    t, rows, dims = current_trace(), length(table) ÷ count, shape(table)
    target = id_of(t, table)
    columns = converted!(t, id_of(t, values), type_of(t, target))
    operands = target, checked_ids!(t, ids, count), columns
    return applied(op, dims, length(dims), operands) do (x, at, new)
        matrix, flat = IR.reshape_to(x, [rows, count]), IR.reshape_to(new, [rows, length(at)])
        return IR.reshape_to(IR.scatter(op, matrix, at, flat), dims)
    end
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
function first_position(ids::TracedArray{T, 1, TracedInteger{T}}) where {T}
    return applied_to(IR.first_position, :first_position, NONE, Int64.(ids)) .+ 1
end

"""
    positions(like, n)

`1:n`. If `like` is traced the result is too, and is computed where it is used, not stored.
"""
positions(_, n::Int) = 1:n
positions(::Traced, n::Int) = iota([n]) .+ 1

"A traced `0, 1, 2, …`, in memory order."
iota(dims::Shape) = traced(IR.iota(current_trace().graph, dims), dims)
