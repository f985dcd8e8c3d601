# Where values live. A `View` is a strided array in a `Buffer`, and a buffer is an offset from a
# *slot*: a base address that is given at run time, such as the arena's or a port's.

const SCRATCH_SLOT = 0
const ARENA_SLOT = 1
const CONSTANT_SLOT = 2
const LAST_STEP_SLOT = 3
port_slot(index::Int)::Int = LAST_STEP_SLOT + index

const CACHE_LINE = 64
round_up(n::Int, multiple::Int)::Int = cld(n, multiple) * multiple

"A block of memory. It starts in the arena, and planning settles its slot and offset."
mutable struct Buffer
    const bytes::Int
    slot::Int
    offset::Int
    "How far it moves with each step: its size for per-step data and outputs, otherwise 0."
    step_bytes::Int
end

"Memory that one thread may use within one kernel."
const SCRATCH = Buffer(0, SCRATCH_SLOT, 0, 0)

struct Address
    buffer::Buffer
    offset::Int
end

"What one thread needs to find memory."
mutable struct Frame
    # The padding keeps what a thread writes with each job out of other threads' cache lines.
    const before::NTuple{8, Int}
    bases::Ptr{Ptr{UInt8}}
    const scratch::Ptr{UInt8}
    # The step within the run, from 0.
    step::Int
    # The shared call that it last ran a piece of, and whether the present piece is of that call
    # too.
    shared::Int
    continues::Bool
    const after::NTuple{8, Int}
end

const PADDING = ntuple(_ -> 0, 8)

Frame(scratch::Ptr{UInt8}) = Frame(PADDING, C_NULL, scratch, 0, -1, false, PADDING)

@inline base_of(frame::Frame, slot::Int)::Ptr{UInt8} = slot == SCRATCH_SLOT ?
    frame.scratch :
    unsafe_load(frame.bases, slot)

@inline function locate(::Type{T}, frame::Frame, address::Address)::Ptr{T} where {T}
    buffer = address.buffer
    base = base_of(frame, buffer.slot)
    return Ptr{T}(base + buffer.offset + frame.step * buffer.step_bytes + address.offset)
end

"The address `n` elements on."
@inline ahead(p::Ptr{T}, n::Int) where {T} = p + n * sizeof(T)

"A strided array in a buffer. Strides count elements, and may be 0 or negative."
struct View
    address::Address
    type::DataType
    dims::Shape
    strides::Vector{Int}
end

dense_strides(dims::Shape)::Vector{Int} = Int[prod(dims[1:(axis - 1)]) for axis in eachindex(dims)]
dense_view(address::Address, type::DataType, dims::Shape) = View(
    address,
    type,
    dims,
    dense_strides(dims),
)

Base.length(view::View) = prod(view.dims)
Base.size(view::View, axis::Int) = IR.extent(view.dims, axis)
Base.stride(view::View, axis::Int) = size(view, axis) == 1 ? 0 : view.strides[axis]
buffer_of(view::View)::Buffer = view.address.buffer
element_bytes(view::View)::Int = sizeof(view.type)

"Whether the elements along `axis` are neighbours in memory."
is_contiguous(view::View, axis::Int)::Bool = size(view, axis) == 1 || stride(view, axis) == 1
is_uniform(view::View)::Bool = all(axis -> stride(view, axis) == 0, eachindex(view.dims))

function is_dense(view::View)::Bool
    expected = dense_strides(view.dims)
    return all(
        axis -> view.dims[axis] == 1 || view.strides[axis] == expected[axis],
        eachindex(view.dims),
    )
end

"Whether the view is all of its buffer, in order."
is_whole(view::View)::Bool = is_dense(view) &&
    length(view) * element_bytes(view) == buffer_of(view).bytes

"A dense view with other dimensions."
reshaped(view::View, dims::Shape)::View = dense_view(view.address, view.type, dims)

"The view broadcast to `dims`."
expanded(view::View, dims::Shape)::View = View(
    view.address,
    view.type,
    dims,
    Int[stride(view, axis) for axis in eachindex(dims)]
)

function permuted(view::View, order::Vector{Int})::View
    axes = Int[order; (length(order) + 1):length(view.dims)]
    return View(
        view.address,
        view.type,
        Int[size(view, i) for i in axes],
        Int[stride(view, i) for i in axes]
    )
end

"The window of size `dims` that `attrs` describe, as a start and a step for each axis."
function window(view::View, attrs::Vector{Int}, dims::Shape)::View
    skipped = sum(axis -> attrs[2axis - 1] * stride(view, axis), 1:(length(attrs) ÷ 2); init = 0)
    strides = Int[stride(view, axis) * get(attrs, 2axis, 1) for axis in eachindex(dims)]
    return View(moved(view, skipped).address, view.type, dims, strides)
end

"The view, `count` elements further on."
function moved(view::View, count::Int)::View
    address = Address(buffer_of(view), view.address.offset + count * element_bytes(view))
    return View(address, view.type, view.dims, view.strides)
end

"The same elements in order, with other dimensions, or `nothing` if no strides describe that."
function restrided(view::View, dims::Shape)::Union{View, Nothing}
    strides, axis, left, step = zero(dims), 0, 1, 0
    for (i, n) in enumerate(dims)
        # Axes are joined until they hold a whole number of this one, as long as memory runs on.
        while left % n != 0
            axis += 1
            left == 1 && (step = stride(view, axis))
            size(view, axis) == 1 || stride(view, axis) == step * left || return nothing
            left *= size(view, axis)
        end
        strides[i], step, left = step, step * n, left ÷ n
    end
    return View(view.address, view.type, dims, strides)
end

"""
A view in the form that kernels read: rows, columns and slices. With a fourth axis, the slices come
in blocks of `block`.
"""
struct Strided
    address::Address
    rows::Int
    columns::Int
    slices::Int
    block::Int
    blocks::Int
end

Strided(address::Address, rows::Int, columns::Int) = Strided(address, rows, columns, 0, 0, 0)

function Strided(view::View)
    strides = stride(view, 1), stride(view, 2), stride(view, 3)
    return Strided(view.address, strides..., size(view, 4) > 1 ? size(view, 3) : 0, stride(view, 4))
end

const HUGE_PAGE = 2^21
const MADV_HUGEPAGE = 14

"""
Zeroed memory, and its first aligned address. A large block asks for huge pages: they save address
translations, and being contiguous, they fill the second-level cache evenly.
"""
function aligned_memory(bytes::Int)::Tuple{Vector{UInt8}, Ptr{UInt8}}
    alignment = Sys.islinux() && bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE
    bytes = round_up(bytes, alignment)
    memory = Vector{UInt8}(undef, bytes + alignment)
    start = pointer(memory) + mod(-Int(pointer(memory)), alignment)
    if alignment == HUGE_PAGE
        ccall(:madvise, Cint, (Ptr{UInt8}, Csize_t, Cint), start, bytes, MADV_HUGEPAGE)
    end
    GC.@preserve memory ccall(:memset, Ptr{Cvoid}, (Ptr{UInt8}, Cint, Csize_t), start, 0, bytes)
    return memory, start
end
