# A chain of elementwise operations, interpreted over blocks that stay in the first-level cache.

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

# Codes beside the indices of `ROUTINES`.
const COUNT_UP = 0
load_code(type::DataType)::Int = -sizeof(type)

# Mutable only so that it is passed by reference.
mutable struct MicroOp
    const code::Int
    const result::Operand
    const args::Vector{Operand}
    # How to read a strided argument, for the codes that load one.
    const walk::Union{Walk, Nothing}
end

struct Map{W} <: Kernel
    ops::Vector{MicroOp}
    count::Int
    registers::Int
end

scratch_bytes(kernel::Map)::Int = FIRST_REGISTER + kernel.registers * REGISTER_BYTES

@inline function locate(::Type{T}, frame::Frame, operand::Operand, start::Int) where {T}
    return locate(T, frame, operand.address) + start * operand.advance
end

"Apply `f` to `n` elements from `start`. `Args` is a tuple type of the arguments' element types."
@generated function sweep(
    f::F,
    ::Val{W},
    ::Type{R},
    ::Type{Args},
    op::MicroOp,
    frame::Frame,
    start::Int,
    n::Int,
) where {F, W, R, Args}
    setup, splats, whole, partial, advance = [], [], [], [], []
    for (i, T) in enumerate(Args.parameters)
        p, step, uniform, V = Symbol(:p, i), Symbol(:step, i), Symbol(:uniform, i), Vec{W, T}
        push!(
            setup,
            :($p = locate($T, frame, @inbounds(op.args[$i]), start)),
            :($uniform = @inbounds op.args[$i].uniform),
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
        in_register = :(@inbounds op.args[$i].advance == 0)
        push!(
            partial,
            :($uniform ? $V(unsafe_load($p)) : $in_register ? load($V, $p) : load($V, $p, n)),
        )
        push!(advance, :($p = ahead($p, $step)))
    end
    return quote
        $(Expr(:meta, :noinline))
        out = locate(R, frame, op.result, start)
        $(setup...)
        if n >= W
            $(splats...)
            while n >= W
                store(out, @inline f($(whole...)))
                $(advance...)
                out, n = ahead(out, W), n - W
            end
        end
        if n > 0
            rest = @inline f($(partial...))
            # A register has room for the whole vector, and a whole store can be read back sooner.
            op.result.advance == 0 && !op.result.uniform ?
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
    op::MicroOp,
    frame::Frame,
    start::Int,
    n::Int,
) where {R, Args}
    out, arity = locate(R, frame, op.result, start), Val(fieldcount(Args))
    sources = ntuple(@inline(j -> locate(R, frame, op.args[j], start)), arity)
    steps = ntuple(@inline(j -> Int(!op.args[j].uniform)), arity)
    for i in 0:(n - 1)
        unsafe_store!(
            ahead(out, i),
            g.f(map((p, step) -> unsafe_load(ahead(p, i * step)), sources, steps)...),
        )
    end
    return nothing
end

function load_block(::Type{T}, width::Val, op::MicroOp, frame::Frame, start::Int, n::Int) where {T}
    # The walk counts from the array's first element, which is `start` before the register's.
    target = ahead(locate(T, frame, op.result.address), -start)
    return copy_walk(
        width,
        target,
        locate(T, frame, @inbounds(op.args[1]).address),
        op.walk::Walk,
        start,
        n,
    )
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
    @eval function interpret(width::Val, op::MicroOp, frame::Frame, start::Int, n::Int)
        code = op.code
        $(cases...)
        code == COUNT_UP && return count_up(width, locate(Int64, frame, op.result, start), start, n)
        code == $(load_code(Bool)) && return load_block(Bool, width, op, frame, start, n)
        code == $(load_code(Int32)) && return load_block(Int32, width, op, frame, start, n)
        return load_block(Int64, width, op, frame, start, n)
    end
end

function execute(kernel::Map{W}, frame::Frame, from::Int, to::Int) where {W}
    start, stop = from * FLAT_UNIT, min(to * FLAT_UNIT, kernel.count)
    while start < stop
        n = min(BLOCK, stop - start)
        for op in kernel.ops
            interpret(Val(W), op, frame, start, n)
        end
        start += n
    end
    return nothing
end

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
    b.cost += cost + 12 * cld(b.count, BLOCK)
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
        Map{b.width}(b.ops, b.count, b.registers),
        b.accesses,
        cld(b.count, FLAT_UNIT),
        b.cost,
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
