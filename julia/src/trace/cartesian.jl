# Cartesian indices and masks, which cover several axes.

"A `CartesianIndex` with a traced part. Base's holds only `Int`s."
struct TracedIndex
    I::Tuple
end

Base.CartesianIndex(i::TracedInteger, rest::Integer...) = TracedIndex((i, rest...))
Base.CartesianIndex(i::Int, j::TracedInteger, rest::Integer...) = TracedIndex((i, j, rest...))
Base.Tuple(index::TracedIndex) = index.I
Base.getindex(index::TracedIndex, axis::Integer) = index.I[axis]
Base.length(index::TracedIndex) = length(index.I)
Broadcast.broadcastable(index::TracedIndex) = Ref(index)

const Cartesian = Union{CartesianIndex, TracedIndex}

function spans_axes(@nospecialize(index))::Bool
    index isa Union{Int, Colon} && return false
    return index isa Union{Cartesian, AbstractArray{<:Cartesian}} ||
        (index isa AbstractArray{Bool} && ndims(index) > 1)
end

"The position of a Cartesian `index` in an array of size `dims`."
function linear_index(index::Cartesian, dims::Shape)
    position = 0
    for (i, count) in zip(reverse(Tuple(index)), reverse(dims))
        if i isa Traced
            checked_ids!(current_trace(), i, count)
        else
            checkbounds(1:count, i)
        end
        position = position * count + (i - 1)
    end
    return position + 1
end

"A size and indices that read the same elements, with one axis for each index."
function by_single_axes(dims::Shape, indices::Vector{Any})::Tuple{Shape, Vector{Any}}
    merged, single, axis = Int[], Any[], 0
    for index in indices
        parts = index isa Cartesian ? Tuple(index) : (index,)
        for part in parts
            is_mask = part isa AbstractArray{Bool}
            span = !spans_axes(part) ? 1 : is_mask ? ndims(part) : length(first(part))
            sizes = Int[IR.extent(dims, axis + i) for i in 1:span]
            if spans_axes(part)
                is_mask &&
                    shape(part) != sizes &&
                    throw(BoundsError(CartesianIndices(Tuple(dims)), part))
                part = is_mask ? vec(part) : map(i -> linear_index(i, sizes), part)
            end
            push!(merged, prod(sizes))
            push!(single, part)
            axis += span
        end
    end
    return append!(merged, dims[(axis + 1):end]), single
end
