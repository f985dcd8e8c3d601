# Fused elementwise loops. A `Map` is a short list of operations, which an interpreter applies to
# one block of elements at a time. Intermediate values stay in *registers*: blocks of scratch memory
# that fit the first-level cache. Each operation's loop is precompiled, so a program can start at
# once. `codegen` later replaces runs of operations by machine code, if the program stays in use.
#
# A map's elements form columns, and a block is a whole number of them. Beside operations on every
# element, it has some on one number for each column, with reductions and broadcasts between the two
# kinds (`rows.jl`). A softmax or a layer norm, or its gradient, is thus one pass over memory.

"The elements in a block. More are taken if there are columns, to share out the work on each."
const BLOCK, COLUMNS_BLOCK = 512, 1024
# Scratch starts with one vector for each argument that is a single number.
const SPLAT_BYTES = 8 * maximum(WIDTHS)
const FIRST_REGISTER = MAX_ARITY * SPLAT_BYTES

"Where one argument or result of a block is."
struct Operand
    address::Address
    "Bytes for each element before the block: the element's size in memory, and 0 in a register."
    advance::Int
    "Whether one number stands for all elements."
    uniform::Bool
end

# Codes beside the indices of `ROUTINES`, after which come those of `PAIRS`.
const COUNT_UP = 0
const MOMENT_STEP = -16
const COMPILED = -17
load_code(type::DataType)::Int = -sizeof(type)
store_code(type::DataType)::Int = -20 - sizeof(type)
spread_code(type::DataType)::Int = -30 - sizeof(type)

"The reductions down a map's columns, and the codes of each on Float32 and on Float64."
const ROW_REDUCTIONS = [(op, T) for op in (:sum, :dot, :maximum, :minimum) for T in IR.FLOATS]
reduction_code(op::Symbol, type::DataType)::Int = -40 - findfirst(==((op, type)), ROW_REDUCTIONS)

is_reduction(code::Int)::Bool = code < -40
is_spread(code::Int)::Bool = -40 < code < -30
is_store(code::Int)::Bool = -30 < code < -20
is_load(code::Int)::Bool = -8 <= code < 0

struct MicroOp
    code::Int
    result::Operand
    args::Vector{Operand}
    "The strided memory that it reads or writes, for the codes that load or store."
    walk::Union{Walk, Nothing}
    "Whether it works on one number for each column, and not on every element."
    per_column::Bool
end

"""
An operand whose memory has been laid out. Before each operation's result and arguments stands a
heading, whose `slot` is the code, `advance` the number of words, and `offset` the index in `ops`.
Its `uniform` says that the operation is told its block in columns, and not in elements.
"""
struct Word
    slot::Int32
    advance::Int16
    uniform::Bool
    offset::Int
    step_bytes::Int
end

"A map without columns has one row. Its units and its blocks are `unit` and `block` columns."
mutable struct Map{W} <: Kernel
    const ops::Vector{MicroOp}
    # The operations again, in one block of memory, so that a step follows no pointers to read them.
    const interpreted::Vector{Word}
    # What runs: those words, or others that call machine code.
    @atomic words::Vector{Word}
    const rows::Int
    const columns::Int
    const unit::Int
    const block::Int
    const scratch::Int
end

function Word(operand::Operand)
    buffer = operand.address.buffer
    offset = buffer.offset + operand.address.offset
    return Word(buffer.slot, operand.advance, operand.uniform, offset, buffer.step_bytes)
end

"One loop that does the work of `count` neighbouring operations."
struct Joined
    code::Int
    operands::Vector{Operand}
    count::Int
end

"Append the words that interpret the operations at `indices`."
function push_words!(words::Vector{Word}, ops::Vector{MicroOp}, indices::UnitRange{Int})::Nothing
    index = first(indices)
    while index in indices
        op = ops[index]
        joined = something(joined_moments(ops, index), Some(joined_pair(ops, index)))
        if joined === nothing || !(index + joined.count - 1 in indices)
            joined = Joined(op.code, Operand[op.result; op.args], 1)
        end
        in_columns = op.per_column || is_reduction(op.code) || is_spread(op.code)
        push!(words, Word(joined.code, length(joined.operands) + 1, in_columns, index, 0))
        foreach(operand -> push!(words, Word(operand)), joined.operands)
        index += joined.count
    end
    return nothing
end

settle!(k::Map)::Nothing = push_words!(empty!(k.interpreted), k.ops, 1:length(k.ops))

scratch_bytes(kernel::Map)::Int = kernel.scratch

"An operation's result (0) or argument (from 1)."
@inline operand(op::Ptr{Word}, i::Int)::Word = unsafe_load(op, i + 2)

@inline function locate(::Type{T}, frame::Frame, word::Word, start::Int) where {T}
    base = base_of(frame, Int(word.slot))
    return Ptr{T}(base + word.offset + frame.step * word.step_bytes + start * word.advance)
end

"Apply `f` to `n` elements from `start`. `Args` is a tuple type of the arguments' element types."
@generated function sweep(
    f::F,
    ::Val{W},
    ::Type{R},
    ::Type{Args},
    op::Ptr{Word},
    frame::Frame,
    start::Int,
    n::Int,
) where {F, W, R, Args}
    setup, splats, whole, partial, advance = [], [], [], [], []
    for (i, T) in enumerate(Args.parameters)
        p, step, uniform, V = Symbol(:p, i), Symbol(:step, i), Symbol(:uniform, i), Vec{W, T}
        push!(
            setup,
            :($p = locate($T, frame, operand(op, $i), start)),
            :($uniform = operand(op, $i).uniform),
        )
        push!(
            splats,
            quote
                $step = $uniform ? 0 : W
                if $uniform
                    splat = Ptr{$T}(frame.scratch + $((i - 1) * SPLAT_BYTES))
                    store(splat, $V(unsafe_load($p)))
                    $p = splat
                end
            end,
        )
        push!(whole, :(load($V, $p)))
        in_register = :(operand(op, $i).advance == 0)
        push!(
            partial,
            :($uniform ? $V(unsafe_load($p)) : $in_register ? load($V, $p) : load($V, $p, n)),
        )
        push!(advance, :($p = ahead($p, $step)))
    end
    several = :(
        @rolled while n >= 4W && !uniform1
            store(out, @inline f(load(Vec{4W, R}, p1)))
            p1, out, n = ahead(p1, 4W), ahead(out, 4W), n - 4W
        end
    )
    return quote
        $(Expr(:meta, :noinline))
        out = locate(R, frame, operand(op, 0), start)
        $(setup...)
        $(F <: Interleaved ? several : nothing)
        if n >= W
            $(splats...)
            @rolled while n >= W
                store(out, @inline f($(whole...)))
                $(advance...)
                out, n = ahead(out, W), n - W
            end
        end
        if n > 0
            rest = @inline f($(partial...))
            # A register has room for the whole vector, and a whole store can be read back sooner.
            operand(op, 0).advance == 0 && !operand(op, 0).uniform ?
                store(out, rest) :
                n == 1 ? unsafe_store!(out, rest[1]) : store(out, rest, n)
        end
        return nothing
    end
end

@noinline function sweep(
    g::OneByOne,
    ::Val,
    ::Type{R},
    ::Type{Args},
    op::Ptr{Word},
    frame::Frame,
    start::Int,
    n::Int,
) where {R, Args}
    out, arity = locate(R, frame, operand(op, 0), start), Val(fieldcount(Args))
    sources = ntuple(@inline(j -> locate(R, frame, operand(op, j), start)), arity)
    steps = ntuple(@inline(j -> Int(!operand(op, j).uniform)), arity)
    @rolled for i in 0:(n - 1)
        unsafe_store!(
            ahead(out, i),
            g.f(map((p, step) -> unsafe_load(ahead(p, i * step)), sources, steps)...),
        )
    end
    return nothing
end

"Copy a block between a register and strided memory."
function move_block(
    ::Type{T},
    kernel::Map{W},
    op::Ptr{Word},
    frame::Frame,
    start::Int,
    n::Int,
) where {T, W}
    target, source = locate(T, frame, operand(op, 0), 0), locate(T, frame, operand(op, 1), 0)
    (; walk, code) = @inbounds kernel.ops[unsafe_load(op).offset]
    # The walk counts from the array's first element, which is `start` before the register's.
    is_load(code) && (target = ahead(target, -start))
    is_store(code) && operand(op, 1).advance == 0 && (source = ahead(source, -start))
    return copy_walk(Val(W), target, source, walk::Walk, start, n)
end

function count_up(::Val{W}, out::Ptr{Int64}, start::Int, n::Int) where {W}
    return each_vector(
        (i, lanes) -> store(ahead(out, i), lane_numbers(Vec{W, Int64}) + (start + i), lanes),
        Val(W),
        n,
    )
end

let cases = map(enumerate(ROUTINES)) do (i, r)
    # Bools fill a register with four times as many lanes.
    width = r.op in (:and, :or, :xor) && r.result === Bool ? :(Val(4W)) : :width
    call = :(sweep($(r.f), $width, $(r.result), $(Tuple{r.args...}), op, frame, start, n))
    return :(code == $i && return $call)
end
    @eval function interpret(
        kernel::Map{W},
        op::Ptr{Word},
        frame::Frame,
        start::Int,
        n::Int,
    ) where {W}
        code, width = unsafe_load(op).slot, Val(W)
        $(cases...)
        code > $(length(ROUTINES)) &&
            return sweep_pair(code - $(length(ROUTINES)), width, op, frame, start, n)
        code == MOMENT_STEP && return moment_step(width, op, frame, start, n)
        code == COUNT_UP &&
            return count_up(width, locate(Int64, frame, operand(op, 0), start), start, n)
        code == COMPILED && return call_compiled(op, frame, start, n)
        is_reduction(Int(code)) && return reduce_block(kernel, op, frame, start, n)
        bytes = mod(-code, 10)
        if is_spread(Int(code))
            bytes == 1 && return spread_block(Bool, kernel, op, frame, start, n)
            bytes == 4 && return spread_block(Int32, kernel, op, frame, start, n)
            return spread_block(Int64, kernel, op, frame, start, n)
        end
        bytes == 1 && return move_block(Bool, kernel, op, frame, start, n)
        bytes == 4 && return move_block(Int32, kernel, op, frame, start, n)
        return move_block(Int64, kernel, op, frame, start, n)
    end
end

"Call a loop of machine code. It is given its operands' addresses at the start of scratch."
@inline function call_compiled(op::Ptr{Word}, frame::Frame, start::Int, n::Int)::Nothing
    heading, table = unsafe_load(op), Ptr{Ptr{UInt8}}(frame.scratch)
    @rolled for i in 1:(heading.advance - 1)
        unsafe_store!(table, locate(UInt8, frame, operand(op, i - 1), 0), i)
    end
    return ccall(Ptr{Cvoid}(heading.step_bytes), Cvoid, (Ptr{Cvoid}, Int, Int), table, start, n)
end

function execute(kernel::Map{W}, frame::Frame, from::Int, to::Int) where {W}
    start, stop = from * kernel.unit, min(to * kernel.unit, kernel.columns)
    words, rows = (@atomic :acquire kernel.words), kernel.rows
    while start < stop
        n = min(kernel.block, stop - start)
        op, last = pointer(words), pointer(words) + sizeof(words)
        while op < last
            size = unsafe_load(op).uniform ? 1 : rows
            interpret(kernel, op, frame, start * size, n * size)
            op = ahead(op, Int(unsafe_load(op).advance))
        end
        start += n
    end
    return nothing
end
