# Copies whose source and target are contiguous along different axes. Element by element, each load
# or store would take a cache line of its own, so these move square blocks through registers.

"The side of the smallest block."
const SMALL_BLOCK = 4

"""
The same walk with the axis along which its source is contiguous second, if its target is contiguous
along the first. Otherwise `nothing`.
"""
function as_transposition(walk::Walk, type::DataType)::Union{Walk, Nothing}
    across = findfirst(i -> walk.from[i] == 1 && walk.dims[i] >= SMALL_BLOCK, eachindex(walk.dims))
    fits = walk.to[1] == 1 && walk.dims[1] >= SMALL_BLOCK && sizeof(type) >= 4
    fits && across !== nothing && across > 1 && walk.from[1] != 0 || return nothing
    order = Int[1; across; setdiff(2:length(walk.dims), across)]
    return Walk(walk.dims[order], walk.to[order], walk.from[order])
end

"The last blocks overlap those before them, so `rows` and `columns` must be at least `L`."
@inline function transpose_blocks(
    ::Val{L},
    target::Ptr{T},
    to::Int,
    source::Ptr{T},
    from::Int,
    rows::Int,
    columns::Int,
) where {L, T}
    # A band of 16 columns uses all of each cache line that it reads.
    for band in 0:16:(columns - 1), row in 0:L:(rows - 1)
        @rolled for column in band:L:(min(band + 16, columns) - 1)
            i, j = min(row, rows - L), min(column, columns - L)
            t, s = ahead(target, j * to + i), ahead(source, i * from + j)
            transpose_block(Val(L), t, to, s, from, AllLanes(), AllLanes())
        end
    end
    return nothing
end

"Transpose some `columns` of matrix number `matrix`, from 0, of a walk from `as_transposition`."
@noinline function transpose_matrix(
    ::Val{W},
    target::Ptr{T},
    source::Ptr{T},
    walk::Walk,
    matrix::Int,
    columns::UnitRange{Int},
) where {W, T}
    (; dims, to, from) = walk
    @inbounds for axis in 3:length(dims)
        matrix, index = divrem(matrix, dims[axis])
        target, source = ahead(target, index * to[axis]), ahead(source, index * from[axis])
    end
    t, s = ahead(target, first(columns) * to[2]), ahead(source, first(columns))
    if W >= 8 && sizeof(T) == 4 && min(dims[1], length(columns)) >= 8
        return transpose_blocks(Val(8), t, to[2], s, from[1], dims[1], length(columns))
    end
    return transpose_blocks(Val(SMALL_BLOCK), t, to[2], s, from[1], dims[1], length(columns))
end

matrix_count(walk::Walk)::Int = prod(view(walk.dims, 3:length(walk.dims)))

"Its units are the matrices, or if there is only one, `strips` of its columns."
struct Transpose{T, W} <: Kernel
    target::Address
    source::Address
    walk::Walk
    strips::Int
end

function execute(kernel::Transpose{T, W}, frame::Frame, from::Int, to::Int) where {T, W}
    target, source = locate(T, frame, kernel.target), locate(T, frame, kernel.source)
    (; walk, strips), columns = kernel, kernel.walk.dims[2]
    if strips > 1
        strip = (from * columns ÷ strips):(to * columns ÷ strips - 1)
        return transpose_matrix(Val(W), target, source, walk, 0, strip)
    end
    for matrix in from:(to - 1)
        transpose_matrix(Val(W), target, source, walk, matrix, 0:(columns - 1))
    end
    return nothing
end

transposition_cost(walk::Walk)::Float64 = 0.2prod(walk.dims) + 10matrix_count(walk)

"`keeps_order` says that the matrices follow each other along the views' last axis."
function transpose_instruction(
    target::View,
    source::View,
    walk::Walk,
    keeps_order::Bool,
    width::Int,
)::Instruction
    strips = matrix_count(walk) == 1 ? max(1, walk.dims[2] ÷ 32) : 1
    kernel = Transpose{carrier(target.type), width}(target.address, source.address, walk, strips)
    span = keeps_order ? walk.dims[1] * walk.dims[2] : 0
    accesses = [flat_access(source, false, span), flat_access(target, true, span)]
    cost = max(transposition_cost(walk), memory_cost(accesses))
    return Instruction(kernel, accesses, matrix_count(walk) * strips, cost)
end

"Copy `source`, broadcast if need be, into `target`. The first access is the read."
function copy_instruction(target::View, source::View, width::Int)::Instruction
    source = expanded(source, target.dims)
    walk = Walk(target, source)
    turned = as_transposition(walk, target.type)
    turned === nothing && return walk_instruction(target, source, walk, width)
    keeps_order = length(walk.dims) > 2 && turned.to[end] == walk.to[end]
    return transpose_instruction(target, source, turned, keeps_order, width)
end

"A whole copy within another kernel. The addresses are byte offsets from two that it is given."
struct Transfer
    to::Int
    from::Int
    walk::Walk
    transposes::Bool
end

function Transfer(target::View, source::View)
    order = sortperm(Int[abs(stride(target, axis)) for axis in eachindex(target.dims)])
    walk = Walk(permuted(target, order), permuted(source, order))
    turned = as_transposition(walk, target.type)
    offsets = target.address.offset, source.address.offset
    return Transfer(offsets..., something(turned, walk), turned !== nothing)
end

function transfer_cost(t::Transfer, width::Int)::Float64
    t.transposes && return 15 + transposition_cost(t.walk)
    # Far apart, each element takes a cache line of its own.
    step = max(abs(t.walk.from[1]), abs(t.walk.to[1]))
    return 15 + walk_cost(t.walk, width) + prod(t.walk.dims) * (step > 8 ? 1.5 : step > 2 ? 0.2 : 0)
end

function transfer(::Val{W}, t::Transfer, target::Ptr{T}, source::Ptr{T})::Nothing where {W, T}
    C = sizeof(T) == 4 ? Int32 : Int64
    to, from, walk = Ptr{C}(target + t.to), Ptr{C}(source + t.from), t.walk
    t.transposes || return copy_walk(Val(W), to, from, walk, 0, prod(walk.dims))
    for matrix in 0:(matrix_count(walk) - 1)
        transpose_matrix(Val(W), to, from, walk, matrix, 0:(walk.dims[2] - 1))
    end
    return nothing
end
