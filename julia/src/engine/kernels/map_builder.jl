"The size of a register's elements, and whether it holds one for each column."
const RegisterKind = @NamedTuple{bytes::Int, per_column::Bool}

"""
Builds a `Map`, one operation at a time. An array's length tells whether it is one for each column.
"""
mutable struct MapBuilder
    const rows::Int
    const columns::Int
    const width::Int
    const ops::Vector{MicroOp}
    const accesses::Vector{Access}
    # A register keeps its kind, so that a compiled loop can write one while it still reads it.
    const kinds::Dict{Operand, RegisterKind}
    const free::Dict{RegisterKind, Vector{Operand}}
    scratch::Int
    cost::Float64
end

function MapBuilder(rows::Int, columns::Int, width::Int)
    return MapBuilder(rows, columns, width, [], [], Dict(), Dict(), FIRST_REGISTER, 0.0)
end

element_count(b::MapBuilder)::Int = b.rows * b.columns
is_per_column(b::MapBuilder, length::Int)::Bool = length < element_count(b)
unit_columns(b::MapBuilder)::Int = cld(FLAT_UNIT, b.rows)
block_columns(b::MapBuilder)::Int = b.rows == 1 ? BLOCK : cld(COLUMNS_BLOCK, b.rows)

function register!(b::MapBuilder, type::DataType, length::Int)::Operand
    kind = RegisterKind((sizeof(type), is_per_column(b, length)))
    free = get!(() -> Operand[], b.free, kind)
    isempty(free) || return pop!(free)
    register = Operand(Address(SCRATCH, b.scratch), 0, element_count(b) == 1)
    elements = min(b.columns, block_columns(b)) * (kind.per_column ? 1 : b.rows)
    # Room for a whole last vector also keeps registers out of each other's cache sets.
    b.scratch += round_up(elements * kind.bytes + max(4, kind.bytes) * maximum(WIDTHS), CACHE_LINE)
    b.kinds[register] = kind
    return register
end

is_register(operand::Operand)::Bool = operand.address.buffer === SCRATCH

function release!(b::MapBuilder, operand::Operand)::Nothing
    is_register(operand) && push!(b.free[b.kinds[operand]], operand)
    return nothing
end

function push_op!(b::MapBuilder, op::MicroOp, cost::Float64)::Operand
    push!(b.ops, op)
    b.cost += cost + 22 * cld(b.columns, block_columns(b))
    return op.result
end

function push_access!(b::MapBuilder, view::View, writes::Bool)::Nothing
    push!(b.accesses, flat_access(view, writes, unit_columns(b) * length(view) ÷ b.columns))
    return nothing
end

"An operand that reads or writes a dense view."
function dense_operand!(b::MapBuilder, view::View, writes::Bool)::Operand
    push_access!(b, view, writes)
    is_single = length(view) == 1
    return Operand(view.address, is_single ? 0 : element_bytes(view), is_single)
end

"An operand that reads a view. If it `may_be_uniform`, one number may stand for all its elements."
function load!(b::MapBuilder, view::View, may_be_uniform::Bool)::Operand
    is_dense(view) && return dense_operand!(b, view, false)
    push_access!(b, view, false)
    may_be_uniform && is_uniform(view) && return Operand(view.address, 0, true)
    walk, source = Walk(reshaped(view, view.dims), view), Operand(view.address, 0, false)
    result, per_column = register!(b, view.type, length(view)), is_per_column(b, length(view))
    op = MicroOp(load_code(view.type), result, [source], walk, per_column)
    return push_op!(b, op, walk_cost(walk, b.width))
end

"Copy a register to a strided view."
function store!(b::MapBuilder, view::View, register::Operand)::Operand
    push_access!(b, view, true)
    walk, target = Walk(view, reshaped(view, view.dims)), Operand(view.address, 0, false)
    op = MicroOp(store_code(view.type), target, [register], walk, is_per_column(b, length(view)))
    return push_op!(b, op, walk_cost(walk, b.width))
end

"A register in which each column is filled with its element of `x`."
function spread!(b::MapBuilder, x::Operand, type::DataType)::Operand
    op = MicroOp(spread_code(type), register!(b, type, element_count(b)), [x], nothing, false)
    return push_op!(b, op, element_count(b) / 24 + b.columns)
end

function count_up!(b::MapBuilder, result::Operand, length::Int)::Operand
    op = MicroOp(COUNT_UP, result, Operand[], nothing, is_per_column(b, length))
    return push_op!(b, op, length / 12)
end

"Add the operation of `node`, which is elementwise or a reduction down the columns."
function compute!(b::MapBuilder, node::Node, result::Operand, args::Vector{Operand})::Operand
    if !IR.operation(node).elementwise
        op = MicroOp(reduction_code(node.op, node.type), result, args, nothing, false)
        return push_op!(b, op, element_count(b) / 16 + 2.5b.columns)
    end
    op = MicroOp(routine_code(node), result, args, nothing, is_per_column(b, length(node)))
    return push_op!(b, op, ROUTINES[op.code].cost * length(node) / 16)
end

function Instruction(b::MapBuilder)
    words, unit = Word[], unit_columns(b)
    kernel = Map{b.width}(b.ops, words, words, b.rows, b.columns, unit, block_columns(b), b.scratch)
    cost = max(b.cost, memory_cost(b.accesses))
    return Instruction(kernel, b.accesses, cld(b.columns, unit), cost)
end

"Whether a kernel that writes `new` and reads `old` still works when they are the same memory."
can_overwrite(::Kernel, new::Buffer, old::Buffer)::Bool = false

function can_overwrite(kernel::Map, new::Buffer, old::Buffer)::Bool
    written = findfirst(op -> op.result.address.buffer === new, kernel.ops)::Int
    (; result, code, per_column) = kernel.ops[written]
    # One part of an array may be written while another is still to be read.
    is_store(code) && return false
    for (i, op) in enumerate(kernel.ops), arg in op.args
        arg.address.buffer === old || continue
        in_step = op.walk === nothing && arg.address.offset == 0 && arg.advance == result.advance
        in_step &= (op.per_column || is_spread(op.code)) == (per_column || is_reduction(code))
        i <= written && in_step || return false
    end
    return true
end
