# The interface between planning and the kernels. A `Kernel` is what runs. An `Instruction` wraps
# one with what the planner needs: the memory that it touches, its estimated cost, and its
# dependencies.

"""
Compiled code with its operands. Its work comes in units, any range of which can run alone:
`execute(kernel, frame, from, to)` does those from `from` up to `to`, counting from 0. No result may
depend on how units are divided, and that is why thread counts don't change results.
"""
abstract type Kernel end

scratch_bytes(::Kernel)::Int = 0

"Called once every buffer has its place."
settle!(::Kernel)::Nothing = nothing

"The most pieces that the units from `from` up to `to` may be split into, for work stealing."
most_pieces(::Kernel, from::Int, to::Int)::Int = to - from

piece_range(from::Int, to::Int, piece::Int, pieces::Int) = from .+
    (piece, piece + 1) .* (to - from) .÷ pieces

function execute_piece(kernel::Kernel, frame::Frame, from::Int, to::Int, piece::Int, pieces::Int)
    return execute(kernel, frame, piece_range(from, to, piece, pieces)...)
end

"""
Memory that a kernel touches. With an `axis`, every `per` units touch only `span` indices along it,
taken in whole blocks of `grain`.
"""
struct Access
    view::View
    writes::Bool
    axis::Int
    span::Int
    per::Int
    grain::Int
end

reading(view::View, axis::Int = 0, span::Int = 1) = Access(view, false, axis, span, 1, 1)
writing(view::View, axis::Int = 0, span::Int = 1) = Access(view, true, axis, span, 1, 1)

"The bytes of its buffer, from 0, between the first and the last that some units touch."
function footprint(access::Access, from::Int, to::Int)::UnitRange{Int}
    view, low, high = access.view, 0, 0
    for axis in eachindex(view.dims)
        first, last = 0, view.dims[axis] - 1
        if axis == access.axis
            (; span, per, grain) = access
            first = from * span ÷ (per * grain) * grain
            last = min(last, cld(to * span, per * grain) * grain - 1)
        end
        a, b = minmax(first * stride(view, axis), last * stride(view, axis))
        low, high = low + a, high + b
    end
    return view.address.offset .+
        ((low * element_bytes(view)):((high + 1) * element_bytes(view) - 1))
end

"A `Bool` in memory, and the value that it must have for an instruction to run."
struct Condition
    address::Address
    expected::Bool
end

"A kernel, with what planning needs to know about it."
mutable struct Instruction
    const kernel::Kernel
    const accesses::Vector{Access}
    const units::Int
    # Estimated nanoseconds for all units together. Estimates only steer the schedule.
    cost::Float64
    # Estimated nanoseconds that each separate range of units costs besides.
    const setup::Float64
    # The flags that it runs under, each with the value that it needs.
    const guards::Vector{Pair{Node, Bool}}
    const conditions::Vector{Condition}
    # The instructions that must wait for it.
    const followers::Vector{Instruction}
end

function Instruction(
    kernel::Kernel,
    accesses::Vector{Access},
    units::Int,
    cost::Real,
    setup::Real = 0,
)
    return Instruction(
        kernel,
        accesses,
        units,
        cost,
        setup + 30,
        Pair{Node, Bool}[],
        Condition[],
        Instruction[],
    )
end

"Estimated nanoseconds to pass over some memory, however little is computed."
function memory_cost(accesses::Vector{Access})::Float64
    bytes(access::Access) = min(
        length(access.view) * element_bytes(access.view),
        length(footprint(reading(access.view), 0, 0)),
    )
    return sum(access -> bytes(access) / (bytes(access) > 100_000 ? 32 : 60), accesses; init = 0.0)
end

"""
Kernels that work on flat ranges take this many elements as a unit, so threads share no cache line.
"""
const FLAT_UNIT = 64

"The access of a kernel whose units are each `span` elements of a view, in order. 0 means any."
function flat_access(view::View, writes::Bool, span::Int = FLAT_UNIT)::Access
    is_dense(view) && (view = reshaped(view, [length(view)]))
    axis = span == 0 ? 0 : something(findlast(>(1), view.dims), 0)
    return Access(view, writes, axis, span, axis == 0 ? 1 : length(view) ÷ view.dims[axis], 1)
end

"The lanes of `type` in a register that holds `width` Float32s."
lanes_of(type::DataType, width::Int)::Int = sizeof(type) == 8 ? width ÷ 2 : width

"A type of the same size as `type`. Kernels that only move values are compiled for these three."
carrier(type::DataType)::DataType = sizeof(type) == 1 ? Bool : sizeof(type) == 4 ? Int32 : Int64
