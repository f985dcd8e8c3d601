# Two cheap operations in one loop, where only the second reads the first's result. Such loops are
# bound by loads and stores, and this saves one of each. The bits are those of two separate loops.

"`outer`, with the result of `inner` as its argument at `position`."
struct Composed{position, F, G}
    outer::F
    inner::G
end

@inline (f::Composed{1})(a::Vec, b::Vec, rest::Vec...) = f.outer(f.inner(a, b), rest...)
@inline (f::Composed{2})(a::Vec, b::Vec, other::Vec) = f.outer(other, f.inner(a, b))

"The names of two operations on Float32, and where the `inner` one's result goes."
struct OperationPair
    inner::Symbol
    outer::Symbol
    position::Int
end

const PAIRS = OperationPair[
    [
        OperationPair(inner, outer, position)
        for inner in (:add, :subtract, :multiply)
        for (outer, position) in ((:add, 1), (:multiply, 1), (:subtract, 1), (:subtract, 2))
    ]
    [OperationPair(test, :select, 1) for test in (:less, :less_equal)]
]

"The function that computes a pair, and the types of its arguments."
function pair_form(pair::OperationPair)::Tuple{Composed, DataType}
    inner, selects = VECTOR_FORMS[pair.inner], pair.outer === :select
    outer = selects ? select : VECTOR_FORMS[pair.outer]
    composed = Composed{pair.position, typeof(outer), typeof(inner)}(outer, inner)
    return composed, NTuple{3 + selects, Float32}
end

"Whether an operation from `index` on reads a register before it is written again."
function is_read_later(ops::Vector{MicroOp}, index::Int, register::Operand)::Bool
    for op in view(ops, index:length(ops))
        register in op.args && return true
        op.result == register && break
    end
    return false
end

"The code and the operands for the two operations from `index` on, if they are such a pair."
function joined_pair(ops::Vector{MicroOp}, index::Int)::Union{Joined, Nothing}
    index < length(ops) || return nothing
    inner, outer = ops[index], ops[index + 1]
    on_singles(op::MicroOp) = op.code > 0 && ROUTINES[op.code].args[end] === Float32
    on_singles(inner) && on_singles(outer) && inner.result.address.buffer === SCRATCH ||
        return nothing
    positions = findall(==(inner.result), outer.args)
    length(positions) == 1 || return nothing
    names = ROUTINES[inner.code].op, ROUTINES[outer.code].op
    position = names[2] in (:add, :multiply) ? 1 : positions[1]
    number = findfirst(==(OperationPair(names..., position)), PAIRS)
    number === nothing && return nothing
    outer.result != inner.result && is_read_later(ops, index + 2, inner.result) && return nothing
    operands = Operand[outer.result; inner.args; filter(!=(inner.result), outer.args)]
    return Joined(length(ROUTINES) + number, operands, 2)
end

let cases = map(enumerate(map(pair_form, PAIRS))) do (i, (f, Args))
    return :(number == $i && return sweep($f, width, Float32, $Args, op, frame, start, n))
end
    @eval function sweep_pair(
        number::Int,
        width::Val,
        op::Ptr{Word},
        frame::Frame,
        start::Int,
        n::Int,
    )
        $(cases...)
        return nothing
    end
end
