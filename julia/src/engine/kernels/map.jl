# Fused elementwise loops. A `Map` is a short list of operations, which an interpreter applies to
# one block of elements at a time. Intermediate values stay in *registers*: blocks of scratch memory
# that fit the first-level cache. Each operation's loop is precompiled, so no program needs new
# code.

const BLOCK = 512
# The extra line keeps registers out of each other's cache sets.
const REGISTER_BYTES = 8BLOCK + CACHE_LINE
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
load_code(type::DataType)::Int = -sizeof(type)

struct MicroOp
    code::Int
    result::Operand
    args::Vector{Operand}
    "How to read a strided argument, for the codes that load one."
    walk::Union{Walk, Nothing}
end

"""
An operand whose memory has been laid out. Before each operation's result and arguments stands a
heading, whose `slot` is the code, `advance` the number of words, and `offset` the index in `ops`.
"""
struct Word
    slot::Int32
    advance::Int16
    uniform::Bool
    offset::Int
    step_bytes::Int
end

struct Map{W} <: Kernel
    ops::Vector{MicroOp}
    "The operations again, in one block of memory, so that a step follows no pointers to read them."
    words::Vector{Word}
    count::Int
    registers::Int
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

function settle!(kernel::Map)::Nothing
    empty!(kernel.words)
    ops, index = kernel.ops, 1
    while index <= length(ops)
        alone = Joined(ops[index].code, Operand[ops[index].result; ops[index].args], 1)
        (; code, operands, count) = something(
            joined_moments(ops, index),
            joined_pair(ops, index),
            alone,
        )
        push!(kernel.words, Word(code, length(operands) + 1, false, index, 0))
        foreach(operand -> push!(kernel.words, Word(operand)), operands)
        index += count
    end
    return nothing
end

scratch_bytes(kernel::Map)::Int = FIRST_REGISTER + kernel.registers * REGISTER_BYTES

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

function load_block(
    ::Type{T},
    kernel::Map{W},
    op::Ptr{Word},
    frame::Frame,
    start::Int,
    n::Int,
) where {T, W}
    target, source = locate(T, frame, operand(op, 0), 0), locate(T, frame, operand(op, 1), 0)
    walk = (@inbounds kernel.ops[unsafe_load(op).offset]).walk::Walk
    # The walk counts from the array's first element, which is `start` before the register's.
    return copy_walk(Val(W), ahead(target, -start), source, walk, start, n)
end

function count_up(::Val{W}, out::Ptr{Int64}, start::Int, n::Int) where {W}
    return each_vector(
        (i, lanes) -> store(ahead(out, i), lane_numbers(Vec{W, Int64}) + (start + i), lanes),
        Val(W),
        n,
    )
end

let cases = [
    :(
        code == $i &&
            return sweep($(r.f), width, $(r.result), $(Tuple{r.args...}), op, frame, start, n)
    )
    for (i, r) in enumerate(ROUTINES)
]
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
        code == $(load_code(Bool)) && return load_block(Bool, kernel, op, frame, start, n)
        code == $(load_code(Int32)) && return load_block(Int32, kernel, op, frame, start, n)
        return load_block(Int64, kernel, op, frame, start, n)
    end
end

function execute(kernel::Map{W}, frame::Frame, from::Int, to::Int) where {W}
    start, stop = from * FLAT_UNIT, min(to * FLAT_UNIT, kernel.count)
    while start < stop
        n = min(BLOCK, stop - start)
        op, last = pointer(kernel.words), pointer(kernel.words) + sizeof(kernel.words)
        while op < last
            interpret(kernel, op, frame, start, n)
            op = ahead(op, Int(unsafe_load(op).advance))
        end
        start += n
    end
    return nothing
end
