"Builds a `Map`, one operation at a time."
mutable struct MapBuilder
    const count::Int
    const width::Int
    const ops::Vector{MicroOp}
    const accesses::Vector{Access}
    const free::Vector{Operand}
    registers::Int
    cost::Float64
end

MapBuilder(count::Int, width::Int) = MapBuilder(
    count,
    width,
    MicroOp[],
    Access[],
    Operand[],
    0,
    0.0,
)

function register!(b::MapBuilder)::Operand
    isempty(b.free) || return pop!(b.free)
    b.registers += 1
    return Operand(
        Address(SCRATCH, FIRST_REGISTER + (b.registers - 1) * REGISTER_BYTES),
        0,
        b.count == 1,
    )
end

function release!(b::MapBuilder, operand::Operand)::Nothing
    operand.address.buffer === SCRATCH && push!(b.free, operand)
    return nothing
end

function push_op!(b::MapBuilder, op::MicroOp, cost::Float64)::Operand
    push!(b.ops, op)
    b.cost += cost + 22 * cld(b.count, BLOCK)
    return op.result
end

"An operand that reads or writes a view, which has the map's number of elements."
function memory_operand!(b::MapBuilder, view::View, writes::Bool)::Operand
    push!(b.accesses, flat_access(view, writes))
    is_uniform(view) && return Operand(view.address, 0, true)
    is_dense(view) && return Operand(view.address, element_bytes(view), false)
    walk = Walk(reshaped(view, view.dims), view)
    op = MicroOp(load_code(view.type), register!(b), [Operand(view.address, 0, false)], walk)
    return push_op!(b, op, walk_cost(walk, b.width))
end

count_up!(b::MapBuilder, result::Operand)::Operand = push_op!(
    b,
    MicroOp(COUNT_UP, result, Operand[], nothing),
    b.count / 12,
)

compute!(b::MapBuilder, code::Int, result::Operand, args::Vector{Operand})::Operand = push_op!(
    b,
    MicroOp(code, result, args, nothing),
    ROUTINES[code].cost * b.count / 16,
)

function Instruction(b::MapBuilder)
    return Instruction(
        Map{b.width}(b.ops, Word[], b.count, b.registers),
        b.accesses,
        cld(b.count, FLAT_UNIT),
        max(b.cost, memory_cost(b.accesses)),
    )
end

"Whether a kernel that writes `new` and reads `old` still works when they are the same memory."
can_overwrite(::Kernel, new::Buffer, old::Buffer)::Bool = false

function can_overwrite(kernel::Map, new::Buffer, old::Buffer)::Bool
    written = findfirst(op -> op.result.address.buffer === new, kernel.ops)::Int
    result = kernel.ops[written].result
    for (i, op) in enumerate(kernel.ops), arg in op.args
        arg.address.buffer === old || continue
        in_step = op.walk === nothing && arg.address.offset == 0 && arg.advance == result.advance
        i <= written && in_step || return false
    end
    return true
end
