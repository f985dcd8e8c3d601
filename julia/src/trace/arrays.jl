# Shapes, joins and products of traced arrays.

const TracedVector = TracedArray{<:Any, 1}
const TracedMatrix = TracedArray{<:Any, 2}

Base.copy(x::TracedArray) = x
Base.zero(x::TracedArray{T}) where {T} = fill(number_type(T)(0), size(x))

function Base.fill(x::TracedNumber, dims::Dims)
    t = current_trace()
    return value_at(t, spread!(t, whole_id(t, x), collect(Int, dims)), length(dims))
end
Base.fill(x::TracedNumber, ::Tuple{}) = x

Base.@nospecializeinfer function Base.reshape(
    @nospecialize(x::TracedArray),
    @nospecialize(dims::Dims),
)
    t = current_trace()
    return value_at(t, reshaped!(t, id_of(t, x)::Id, collect(Int, dims)::Shape), length(dims))
end

function Base.permutedims(x::TracedArray, order)
    axes = collect(Int, order)
    length(axes) == ndims(x) && isperm(axes) ||
        throw(ArgumentError("$order is no order of the axes"))
    return applied_to(node -> IR.permute(node, axes), :permute, axes, x)
end

Base.permutedims(x::TracedMatrix) = permutedims(x, (2, 1))
Base.adjoint(x::TracedMatrix) = permutedims(x)
Base.transpose(x::TracedMatrix) = permutedims(x)

"A transposed vector. Unlike a one-row matrix, it gives a number when multiplied by a vector."
const TracedRow = LinearAlgebra.AdjOrTrans{<:Real, <:TracedVector}

unwrapped(x::TracedRow) = reshape(parent(x), 1, :)
Broadcast.broadcastable(x::TracedRow) = unwrapped(x)

function Base.reverse(x::TracedArray; dims = 1:ndims(x))
    return x[ntuple(axis -> dims === (:) || axis in dims ? (size(x, axis):-1:1) : (:), ndims(x))...]
end

function Base.repeat(x::TracedArray, counts::Integer...)
    dims = IR.at_rank(shape(x), max(ndims(x), length(counts)))
    times = IR.at_rank(collect(Int, counts), length(dims))
    return applied_to(:repeat, times, x, length(dims)) do node
        spaced = IR.reshape_to(node, vec([dims'; ones(Int, 1, length(dims))]))
        return IR.reshape_to(IR.broadcast_to(spaced, vec([dims'; times'])), dims .* times)
    end
end

function join_along(axis::Int, parts::Vector{Any})
    t, rank = current_trace(), max(axis, maximum(part -> ndims(part)::Int, parts))
    # A loop that collects its results often starts from an empty array.
    ids = promoted(t, filter(part -> size(part, axis)::Int > 0, parts))
    return value_at(t, push_entry!(t, join_entry!(t, axis, ids)), rank)
end

# The first or the second part must be traced, for dispatch to get here.
const Part = Union{Real, Array{<:Real}, TracedArray}
const TracedOrRow = Union{TracedArray, TracedRow}
for (name, axis) in (:vcat => 1, :hcat => 2)
    for (first_part, second_part) in (
            (TracedArray, Part),
            (Union{Real, Array{<:Real}}, TracedArray),
            (TracedRow, TracedOrRow),
            (TracedArray, TracedRow),
        )
        @eval function Base.$name(x::$first_part, y::$second_part, rest::Union{Part, TracedRow}...)
            return join_along($axis, Any[x, y, rest...])
        end
    end
    @eval Base.$name(x::TracedArray) = join_along($axis, Any[x])
    @eval function Base.reduce(
        ::typeof($name),
        parts::AbstractVector{<:Union{TracedVector, TracedMatrix}},
    )
        return join_along($axis, collect(Any, parts))
    end
end
Base.cat(x::TracedArray, rest::Part...; dims::Int) = join_along(dims, Any[x, rest...])

function Base.stack(parts::Vector{<:TracedArray}; dims = :)
    allequal(map(size, parts)) || throw(DimensionMismatch("`stack` needs equal sizes"))
    rank = ndims(parts[1]) + 1
    stacked = join_along(rank, collect(Any, parts))
    return dims === (:) ? stacked : permutedims(stacked, [1:(dims - 1); rank; dims:(rank - 1)])
end

Base.@nospecializeinfer function product(@nospecialize(a), @nospecialize(b))
    is_number = a isa LinearAlgebra.AdjOrTransAbsVec && ndims(b) == 1
    rank = is_number ? 0 : max(ndims(a) == 3 ? 3 : 1, ndims(b)::Int)
    ids = promoted(current_trace(), Any[a, b])
    return applied(nodes -> IR.matmul(nodes[1], nodes[2]), :matmul, NONE, rank, ids)
end

const PlainVector = Union{Vector{<:Real}, SubArray{<:Real, 1}, BitVector}
const PlainMatrix = Union{
    Matrix{<:Real},
    SubArray{<:Real, 2},
    Base.ReshapedArray{<:Real, 2},
    BitMatrix,
    LinearAlgebra.AdjOrTrans{<:Real, <:Matrix},
}
for (left, right) in (
        (TracedMatrix, TracedMatrix),
        (TracedMatrix, TracedVector),
        (TracedMatrix, PlainMatrix),
        (TracedMatrix, PlainVector),
        (PlainMatrix, TracedMatrix),
        (PlainMatrix, TracedVector),
        (TracedVector, TracedMatrix),
    )
    @eval Base.:*(a::$left, b::$right) = product(a, b)
end
for wrapper in (LinearAlgebra.Adjoint, LinearAlgebra.Transpose)
    @eval Base.:*(a::$wrapper{<:Real, <:TracedVector}, b::TracedMatrix) = product(a, b)
    @eval Base.:*(a::TracedVector, b::$wrapper{<:Real, <:TracedVector}) = product(a, b)
end

# LinearAlgebra would start with `x * a`, which is a matrix here, and end with a vector.
Base.:*(x::TracedRow, a::TracedMatrix, y::TracedVector) = LinearAlgebra.dot(parent(x), a * y)

"""
    batched_product(a, b)

The matrix product of each pair of slices: `(m, k, batch) × (k, n, batch) → (m, n, batch)`.

    size(batched_product(ones(2, 3, 5), ones(3, 4, 5)))  # (2, 4, 5)
"""
function batched_product(a::AbstractArray{<:Real, 3}, b::AbstractArray{<:Real, 3})
    (a isa Traced || b isa Traced) && return product(a, b)
    return stack(a[:, :, i] * b[:, :, i] for i in eachindex(axes(a, 3), axes(b, 3)))
end

function dot_node((a, b)::Vector{Node})::Node
    length(a) == length(b) || throw(DimensionMismatch("`dot` needs equal lengths"))
    type = IR.is_float(a) ? a.type : Int64
    flat(x::Node)::Node = IR.reshape_to(IR.convert_to(x, type), [length(x)])
    return IR.reduce_along(:sum, IR.apply(:multiply, flat(a), flat(b)), [1])
end

const PlainArray = Union{Array, SubArray, Base.ReshapedArray, BitArray, AbstractRange}
for (left, right) in (
        (TracedArray, TracedArray),
        (TracedArray, PlainArray),
        (PlainArray, TracedArray),
    )
    @eval function LinearAlgebra.dot(x::$left, y::$right)
        return applied(dot_node, :dot, NONE, 0, promoted(current_trace(), Any[x, y]))
    end
end
function LinearAlgebra.dot(x::TracedArray{T}, y::TracedArray{T}) where {T <: AbstractFloat}
    t = current_trace()
    return TracedFloat{T}(t, record!(dot_node, t, :dot, NONE, (id_of(t, x), id_of(t, y))))
end
LinearAlgebra.dot(x::TracedVector, a::TracedMatrix, y::TracedVector) = LinearAlgebra.dot(x, a * y)
