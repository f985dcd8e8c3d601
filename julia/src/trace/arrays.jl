# Shapes, joins and products of traced arrays.

const TracedVector = TracedArray{<:Any, 1}
const TracedMatrix = TracedArray{<:Any, 2}

Base.copy(x::TracedArray) = x
Base.zero(x::TracedArray) = fill(zero(eltype(x)), size(x))

function Base.fill(x::TracedNumber, dims::Dims)
    require_single(x)
    return traced(IR.broadcast_to(x.node, collect(Int, dims)), collect(Int, dims))
end
Base.fill(x::TracedNumber, ::Tuple{}) = x

Base.reshape(x::TracedArray, dims::Dims) = traced(
    IR.reshape_to(x.node, collect(Int, dims)),
    collect(Int, dims),
)

function Base.permutedims(x::TracedArray, order)
    axes = collect(Int, order)
    length(axes) == ndims(x) && isperm(axes) ||
        throw(ArgumentError("$order is no order of the axes"))
    return traced(IR.permute(x.node, axes), shape(x)[axes])
end

Base.permutedims(x::TracedMatrix) = permutedims(x, (2, 1))
Base.adjoint(x::TracedMatrix) = permutedims(x)
Base.transpose(x::TracedMatrix) = permutedims(x)

"A transposed vector. Unlike a one-row matrix, it gives a number when multiplied by a vector."
const TracedRow = LinearAlgebra.AdjOrTrans{<:TracedNumber, <:TracedVector}

Broadcast.broadcastable(x::TracedRow) = reshape(parent(x), 1, :)

function Base.reverse(x::TracedArray; dims = 1:ndims(x))
    return x[ntuple(axis -> dims === (:) || axis in dims ? (size(x, axis):-1:1) : (:), ndims(x))...]
end

function Base.repeat(x::TracedArray, counts::Integer...)
    dims = IR.at_rank(shape(x), max(ndims(x), length(counts)))
    times = IR.at_rank(collect(Int, counts), length(dims))
    spaced = IR.reshape_to(x.node, vec([dims'; ones(Int, 1, length(dims))]))
    return traced(IR.broadcast_to(spaced, vec([dims'; times'])), dims .* times)
end

function join_along(axis::Int, parts::Vector{Any})
    foreach(require_single, parts)
    parts = Any[Broadcast.broadcastable(part) for part in parts]
    node = IR.concatenate(promoted(parts), axis)
    return traced(node, IR.at_rank(node.dims, max(axis, maximum(ndims, parts))))
end

# The first or the second part must be traced, for dispatch to get here.
const Part = Union{Real, Array{<:Real}, TracedArray}
const TracedOrRow = Union{TracedArray, TracedRow}
for (first_part, second_part) in (
        (TracedArray, Part),
        (Array{<:Real}, TracedArray),
        (TracedRow, TracedOrRow),
    )
    @eval begin
        Base.vcat(x::$first_part, y::$second_part, rest::Union{Part, TracedRow}...) = join_along(
            1,
            Any[x, y, rest...],
        )
        Base.hcat(x::$first_part, y::$second_part, rest::Union{Part, TracedRow}...) = join_along(
            2,
            Any[x, y, rest...],
        )
    end
end
Base.cat(x::TracedArray, rest::Part...; dims::Int) = join_along(dims, Any[x, rest...])

function product(@nospecialize(a), @nospecialize(b))
    node = IR.matmul(promoted(Any[Broadcast.broadcastable(a), Broadcast.broadcastable(b)])...)
    a isa LinearAlgebra.AdjOrTransAbsVec && ndims(b) == 1 && return number(node)
    return traced(node, IR.at_rank(node.dims, max(ndims(a) == 3 ? 3 : 1, ndims(b))))
end

const PlainVector = Vector{<:Real}
const PlainMatrix = Union{Matrix{<:Real}, LinearAlgebra.AdjOrTrans{<:Real, <:Matrix}}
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
    @eval Base.:*(a::$wrapper{<:TracedNumber, <:TracedVector}, b::TracedMatrix) = product(a, b)
    @eval Base.:*(a::TracedVector, b::$wrapper{<:TracedNumber, <:TracedVector}) = product(a, b)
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

for (left, right) in ((TracedArray, TracedArray), (TracedArray, Array), (Array, TracedArray))
    @eval function LinearAlgebra.dot(x::$left, y::$right)
        length(x) == length(y) || throw(DimensionMismatch("`dot` needs equal lengths"))
        return sum(vec(x) .* vec(y))
    end
end

function LinearAlgebra.norm(x::TracedArray, p::Real = 2)
    return p == 2 ?
        sqrt(sum(abs2, x)) :
        p == Inf ? maximum(abs, x) : sum(abs.(x).^p)^inv(oftype(float(first(x)), p))
end
