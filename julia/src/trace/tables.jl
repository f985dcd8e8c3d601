# Ordinary arrays, and the rows or columns of any array, at traced indices.

"""
The entry of an ordinary table. Comparing a large one with its copy at every read would be slow, so
that is done after 1, 2, 4, … reads.
"""
function table_id!(t::Trace, @nospecialize(table))::Id
    length(table)::Int <= 1024 && return id_of(t, table)
    id, reads = get(t.tables, table, (Id(0), 0))
    if reads == 0 || !is_constant(t, id)
        id = id_of(t, table)
    elseif ispow2(reads) && !isequal(table, t.arrays[t.entries[id].data])
        advice = "Read from a copy, or pass it as an argument."
        throw(HotLoopError("An array that is read at traced ids changed while tracing. $advice"))
    end
    t.tables[table] = (id, reads + 1)
    return id
end

Base.@nospecializeinfer function read_table(@nospecialize(table), @nospecialize(indices...))
    t = current_trace()
    id = eltype(table) <: TracedNumber ? id_of(t, table) : table_id!(t, table)
    return index_into(t, id, shape(table), Any[indices...])
end

const Table = Union{
    Array{<:Real},
    BitArray,
    SubArray{<:Real},
    Base.ReshapedArray{<:Real},
    LinearAlgebra.AdjOrTrans{<:Real, <:Matrix},
}
const PlainIndex = Union{Native, Colon, AbstractRange{<:Native}, Array{<:Native}, BitArray}
const UnknownIndex = Union{TracedInteger, TracedArray, TracedIndex, Array{TracedIndex}}

for name in (:getindex, :view), before in 0:3
    plain = [Symbol(:i, axis) for axis in 1:before]
    typed = [:($i::PlainIndex) for i in plain]
    @eval function Base.$name(table::Table, $(typed...), ids::UnknownIndex, rest...)
        return read_table(table, $(plain...), ids, rest...)
    end
end

# Base has methods for an `Array` at integers of any kind, which traced ones are too.
for before in 0:3, Rest in (Integer, Union{Integer, CartesianIndex})
    plain = [Symbol(:i, axis) for axis in 1:before]
    typed = [:($i::Union{Bool, Int32, Int64}) for i in plain]
    @eval function Base.getindex(
        table::Array{<:Real},
        $(typed...),
        id::TracedInteger,
        rest::$Rest...,
    )
        return read_table(table, $(plain...), id, rest...)
    end
end

# `eachrow(table)[ids]`, and the like.
function Base.getindex(slices::Base.Slices{<:Any, <:Any, <:Any, <:Any, 1}, id::TracedInteger)
    return parent(slices)[map(axis -> axis === (:) ? (:) : id, slices.slicemap)...]
end
function Base.getindex(slices::Base.Slices{<:Any, <:Any, <:Any, <:Any, 1}, ids::TracedArray)
    return Any[slices[id] for id in ids]
end
