# Functions that depend on the order of an array's elements, or on their order by size.

"The position, from 0, of the first element that equals the extreme `op`. NaN beats any number."
function first_extreme(op::Symbol, x::Node, axes::Vector{Int})::Node
    x = IR.stop_gradient(x.type === Bool ? IR.convert_to(x, Int32) : x)
    found = IR.apply(:equal, x, IR.reduce_along(op, x, axes))
    IR.is_float(x) && (found = IR.apply(:or, found, IR.apply(:unequal, x, x)))
    beyond = IR.constant(x.graph, Int64, length(x))
    return IR.reduce_along(:minimum, IR.select(found, IR.iota(x.graph, x.dims), beyond), axes)
end

"A traced position from 0 as a Cartesian index into an array of size `dims`."
function cartesian_index(position::TracedInteger, @nospecialize(dims::Dims))::TracedIndex
    strides = Base.size_to_strides(1, dims...)
    return TracedIndex(map((stride, n) -> rem(div(position, stride), n) + 1, strides, dims))
end

Base.@nospecializeinfer function extreme_index(op::Symbol, @nospecialize(x), @nospecialize(dims))
    axes = reduced_axes(x, dims)
    rank = dims === (:) ? 0 : ndims(x)
    found = applied_to(node -> first_extreme(op, node, axes), Symbol(:first_, op), axes, x, rank)
    ndims(x) == 1 && return found .+ 1
    rank == 0 && return cartesian_index(found, size(x))
    return TracedIndex[cartesian_index(position, size(x)) for position in collect(found)]
end

for (arg, find, op) in ((:argmax, :findmax, :maximum), (:argmin, :findmin, :minimum))
    @eval Base.$arg(x::Symbolic; dims = :) = extreme_index($(QuoteNode(op)), x, dims)
    @eval Base.$find(x::Symbolic; dims = :) = $op(as_traced(x); dims), $arg(x; dims)
end

"The operation `op`, which works down columns, along `axis`."
function down_axis(op::Symbol, @nospecialize(x), axis::Int, attrs::Vector{Int} = Int[])
    order = collect(1:max(axis, ndims(x)::Int))
    order[1], order[axis] = axis, 1
    return applied_to(op, Int[axis; attrs], x) do node
        return IR.permute(IR.make(IR.draft(op, [IR.permute(node, order)]; attrs)), order)
    end
end

only_axis(x::AbstractVector)::Int = 1
only_axis(x::AbstractArray)::Int = throw(UndefKeywordError(:dims))

for name in (:cumsum, :cumprod)
    @eval function Base.$name(x::TracedArray{T}; dims::Integer = only_axis(x)) where {T}
        return down_axis($(QuoteNode(name)), T <: AbstractFloat ? x : Int64.(x), Int(dims))
    end
    @eval Base.$name(x::TracedVector; dims::Integer = 1) = @invoke $name(x::TracedArray; dims)
end

function Base.sortperm(x::Symbolic{1}; rev::Bool = false)
    return down_axis(:argsort, countable.(stop_gradient(as_traced(x))), 1, Int[rev]) .+ 1
end
Base.sort(x::Symbolic{1}; rev::Bool = false) = as_traced(x)[sortperm(x; rev)]
