# The elementwise operations, each as a loop over one block of elements.

@inline relu(x::V) where {V <: Vec} = select(x <= 0, zero(V), x)
@inline gate(reference::V, x::V) where {V <: Vec} = select(reference <= 0, zero(V), x)
@inline blend(a::V, x::V, b::V, y::V) where {V <: Vec} = muladd(a, x, b * y)
@inline blend_square(a::V, x::V, b::V, y::V) where {V <: Vec} = muladd(a, x, b * (y * y))
@inline descend(x::V, size::V, m::V, v::V, ϵ::V) where {V <: Vec} = x - size * m / (sqrt(v) + ϵ)
@inline function shift_right(x::Vec{W, T}, by::Vec{W, T}) where {W, T}
    return select((0 <= by) & (by < 8sizeof(T)), x >>> (by & (8sizeof(T) - 1)), zero(Vec{W, T}))
end

"A function that has no vector form."
struct OneByOne{F}
    f::F
end

"A function with a long dependency chain. It is given four vectors at a time, to hide the latency."
struct Interleaved{F} <: Function
    f::F
end
@inline (g::Interleaved)(x::Vec) = g.f(x)

struct Cast{T} end
@inline (::Cast{T})(x::Vec) where {T} = cast(T, x)

"The vector form of each operation that has one. The rest run their reference on each element."
const VECTOR_FORMS = Dict{Symbol, Function}(
    :add => +,
    :subtract => -,
    :multiply => *,
    :divide => /,
    :negate => -,
    :sqrt => sqrt,
    :floor => floor,
    :round => round,
    :shift_right => shift_right,
    :and => &,
    :or => |,
    :xor => xor,
    :mix => IR.mix,
    :equal => ==,
    :unequal => differs,
    :less => <,
    :less_equal => <=,
)

const FLOAT32_FORMS = Dict{Symbol, Function}(
    :exp => Interleaved(vexp),
    :expm1 => Interleaved(vexpm1),
    :log => Interleaved(vlog),
    :log1p => Interleaved(vlog1p),
    :tanh => Interleaved(vtanh),
    :sigmoid => Interleaved(vsigmoid),
    :sin => vsin,
    :cos => vcos,
    :erf => Interleaved(verf),
)

"Operations that `patterns.jl` makes of several others, with their arity."
const FUSED_FORMS = Dict{Symbol, Tuple{Function, Int}}(
    :relu => (relu, 1),
    :gate => (gate, 2),
    :blend => (blend, 4),
    :blend_square => (blend_square, 4),
    :descend => (descend, 5),
)

const MAX_ARITY = 5

"An operation at definite types."
struct Routine
    op::Symbol
    result::DataType
    args::Vector{DataType}
    f::Any
    "Estimated nanoseconds for 16 elements."
    cost::Float64
end

function all_routines()::Vector{Routine}
    routines = Routine[]
    for op in sort!(collect(keys(IR.ELEMENTWISE))), T in IR.ELEMENTWISE[op].types
        operation = IR.ELEMENTWISE[op]
        f, cost = haskey(VECTOR_FORMS, op) ?
            (VECTOR_FORMS[op], op in (:divide, :sqrt, :mix) ? 3.0 : 0.7) :
            haskey(FLOAT32_FORMS, op) && T === Float32 ?
                (FLOAT32_FORMS[op], 7.0) :
                (OneByOne(operation.reference), 100.0)
        push!(
            routines,
            Routine(op, op in IR.COMPARISONS ? Bool : T, fill(T, operation.arity), f, cost),
        )
    end
    for op in sort!(collect(keys(FUSED_FORMS))), T in IR.FLOATS
        f, arity = FUSED_FORMS[op]
        push!(routines, Routine(op, T, fill(T, arity), f, op === :descend ? 4.5 : 1.2))
    end
    for T in IR.ALL_TYPES
        push!(routines, Routine(:select, T, [Bool, T, T], select, 1.0))
        append!(
            routines,
            (Routine(:convert, S, [T], Cast{S}(), 1.0) for S in IR.NUMBERS if S !== T)
        )
    end
    return routines
end

const ROUTINES = all_routines()

"The index in `ROUTINES` of each operation, result type and last argument's type."
const ROUTINE_CODES = Dict(
    (r.op, r.result, r.args[end]) => code
    for (code, r) in enumerate(ROUTINES)
)

routine_code(node::Node)::Int = ROUTINE_CODES[(node.op, node.type, node.args[end].type)]
