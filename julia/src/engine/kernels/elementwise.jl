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

"A long function. Its loop calls it, so that it is compiled once and not for the last vector too."
struct Outlined{F} <: Function
    f::F
end
@inline (g::Outlined)(xs::Vararg{Vec, N}) where {N} = call_outlined(g.f, xs...)
@noinline call_outlined(f::F, xs::Vararg{Vec, N}) where {F, N} = f(xs...)

struct Cast{T} end
@inline (::Cast{T})(x::Vec) where {T} = cast(T, x)

"Vector forms. An operation with none here or in `LONG_FORMS` runs its reference on each element."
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

"The forms that take many instructions, each with its nanoseconds for 16 elements of four bytes."
const LONG_FORMS = Dict{Symbol, Tuple{Function, Float64}}(
    :exp => (Interleaved(vexp), 7),
    :expm1 => (Interleaved(vexpm1), 7),
    :log => (Interleaved(vlog), 7),
    :log1p => (Interleaved(vlog1p), 7),
    :tanh => (Interleaved(vtanh), 7),
    :sigmoid => (Interleaved(vsigmoid), 7),
    :sin => (vsin, 7),
    :cos => (vcos, 7),
    :erf => (Interleaved(verf), 7),
    :power => (Outlined(vpower), 35),
    :atan2 => (Outlined(vatan2), 10),
    :fmod => (Outlined(vfmod), 5),
    :quotient => (Outlined(vquotient), 7),
    :remainder => (Outlined(vremainder), 7),
)

"The function that runs an elementwise operation on `T`, and its cost."
function form_of(op::Symbol, T::DataType)::Tuple{Any, Float64}
    haskey(VECTOR_FORMS, op) && return VECTOR_FORMS[op], op in (:divide, :sqrt, :mix) ? 3.0 : 0.7
    haskey(LONG_FORMS, op) || return OneByOne(IR.ELEMENTWISE[op].reference), 100.0
    f, cost = LONG_FORMS[op]
    sizeof(T) == 4 && return f, cost
    # A vector of wide elements is two registers already.
    return Outlined(f isa Union{Interleaved, Outlined} ? f.f : f), 2.5cost
end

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
        f, cost = form_of(op, T)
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
