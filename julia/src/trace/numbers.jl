# Base's functions on traced numbers. Types promote as they do on ordinary numbers.

Base.promote_rule(::Type{TracedNumber{T}}, ::Type{TracedNumber{S}}) where {T, S} = TracedNumber{
    promote_type(T, S),
}
Base.promote_rule(::Type{TracedNumber{T}}, ::Type{S}) where {T, S <: Real} = TracedNumber{
    element_type(promote_type(T, S)),
}
# Base has rules of its own for these against every Real.
Base.promote_rule(::Type{Bool}, ::Type{TracedNumber{T}}) where {T} = TracedNumber{T}
Base.promote_rule(::Type{S}, ::Type{TracedNumber{T}}) where {S <:
    AbstractIrrational, T} = TracedNumber{float(T)}

function TracedNumber{T}(x::Real) where {T}
    node = x isa TracedNumber ? IR.convert_to(x.node, T) : IR.constant(current_trace().graph, T, x)
    return TracedNumber{T}(node)
end
TracedNumber{T}(x::TracedNumber{T}) where {T} = x

Base.Float32(x::TracedNumber) = TracedNumber{Float32}(x)
Base.Float64(x::TracedNumber) = TracedNumber{Float64}(x)
Base.float(x::TracedNumber{T}) where {T} = TracedNumber{float(T)}(x)
Base.float(::Type{TracedNumber{T}}) where {T} = TracedNumber{float(T)}
for name in (:eps, :floatmin, :floatmax, :typemin, :typemax)
    @eval Base.$name(::Type{TracedNumber{T}}) where {T} = TracedNumber{T}($name(T))
end

function Base.trunc(::Type{I}, x::TracedNumber) where {I <: Union{Int32, Int64}}
    return TracedNumber{I}(x)
end
for name in (:floor, :ceil, :round)
    @eval Base.$name(::Type{I}, x::TracedNumber) where {I <: Union{Int32, Int64}} = trunc(
        I,
        $name(x),
    )
end
for I in (:Int32, :Int64)
    @eval Base.$I(x::TracedNumber{<:Integer}) = TracedNumber{$I}(x)
end

unary(op::Symbol, @nospecialize(x::TracedNumber)) = number(IR.apply(op, x.node))
binary(op::Symbol, @nospecialize(x), @nospecialize(y)) = number(IR.apply(op, promoted(Any[x, y])))

"Arithmetic counts `Bool`s as `Int`s."
function arithmetic(op::Symbol, @nospecialize(values...))
    nodes = promoted(collect(Any, values))
    nodes[1].type === Bool && (nodes = Node[IR.convert_to(node, Int64) for node in nodes])
    return number(IR.apply(op, nodes))
end

Base.:+(x::TracedNumber, y::TracedNumber) = arithmetic(:add, x, y)
Base.:-(x::TracedNumber, y::TracedNumber) = arithmetic(:subtract, x, y)
Base.:-(x::TracedNumber) = arithmetic(:negate, x)
Base.:*(x::TracedNumber, y::TracedNumber) = arithmetic(:multiply, x, y)
# As in Base, `false` is a zero that beats NaN.
Base.:*(x::TracedNumber{Bool}, y::TracedNumber) = ifelse(x, y, zero(y))
Base.:*(x::TracedNumber, y::TracedNumber{Bool}) = y * x
Base.:*(x::TracedNumber{Bool}, y::TracedNumber{Bool}) = x & y
Base.:/(x::TracedNumber, y::TracedNumber) = binary(:divide, map(float, promote(x, y))...)
Base.:^(x::TracedNumber, y::TracedNumber) = binary(:power, x, y)

function Base.:^(x::TracedNumber, n::Integer)
    n < 0 && return inv(x^-n)
    n <= 1 && return n == 0 ? one(x) : x
    half = x^(n ÷ 2)
    return isodd(n) ? half * half * x : half * half
end

for name in (:sqrt, :exp, :expm1, :log, :log1p, :tanh, :sin, :cos)
    @eval Base.$name(x::TracedNumber) = unary($(QuoteNode(name)), float(x))
end
IR.erf(x::TracedNumber) = unary(:erf, float(x))
IR.sigmoid(x::TracedNumber) = unary(:sigmoid, float(x))
Base.tan(x::TracedNumber) = sin(x) / cos(x)
Base.sinh(x::TracedNumber) = (expm1(x) - expm1(-x)) / 2
Base.cosh(x::TracedNumber) = (exp(x) + exp(-x)) / 2
Base.atanh(x::TracedNumber) = (log1p(x) - log1p(-x)) / 2
Base.log2(x::TracedNumber) = log(x) / oftype(float(x), log(2))
Base.log10(x::TracedNumber) = log(x) / oftype(float(x), log(10))

Base.floor(x::TracedNumber) = IR.is_float(x.node) ? unary(:floor, x) : x
Base.round(x::TracedNumber) = IR.is_float(x.node) ? unary(:round, x) : x
Base.ceil(x::TracedNumber) = -floor(-x)
Base.trunc(x::TracedNumber) = ifelse(x < 0, ceil(x), floor(x))

for (name, op) in (:div => :quotient, :rem => :remainder, :& => :and, :| => :or, :xor => :xor)
    @eval Base.$name(x::TracedNumber, y::TracedNumber) = binary($(QuoteNode(op)), x, y)
    @eval Base.$name(x::TracedNumber, y::Integer) = $name(promote(x, y)...)
    @eval Base.$name(x::Integer, y::TracedNumber) = $name(promote(x, y)...)
end
Base.:>>>(x::TracedNumber, by::Int) = binary(:shift_right, x, oftype(x, by))
IR.mix(key::TracedNumber, index::Real) = binary(:mix, key, index)
Base.:!(x::TracedNumber{Bool}) = xor(x, true)
Base.iseven(x::TracedNumber) = rem(x, 2) == 0
Base.isodd(x::TracedNumber) = rem(x, 2) != 0

function Base.mod(x::TracedNumber, y::TracedNumber)
    rest = rem(x, y)
    return ifelse((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
end

Base.fld(x::TracedNumber, y::TracedNumber) = div(x, y) - (mod(x, y) != rem(x, y))
Base.cld(x::TracedNumber, y::TracedNumber) = fld(x, y) + (rem(x, y) != 0)
for name in (:fld, :cld)
    @eval Base.$name(x::TracedNumber, y::Integer) = $name(promote(x, y)...)
    @eval Base.$name(x::Integer, y::TracedNumber) = $name(promote(x, y)...)
end

Base.:(==)(x::TracedNumber, y::TracedNumber) = binary(:equal, x, y)
Base.:<(x::TracedNumber, y::TracedNumber) = arithmetic(:less, x, y)
Base.:<=(x::TracedNumber, y::TracedNumber) = arithmetic(:less_equal, x, y)
Base.isnan(x::TracedNumber) = binary(:unequal, x, x)
Base.isfinite(x::TracedNumber) = x - x == zero(x)
Base.isinf(x::TracedNumber) = !isfinite(x) & !isnan(x)

function Base.ifelse(
    condition::TracedNumber{Bool},
    @nospecialize(yes::Real),
    @nospecialize(no::Real),
)
    a, b = promoted(Any[yes, no])
    return number(IR.select(condition.node, a, b))
end

# Kinks are spelled as selections, which fixes their gradients: `abs` has slope 0 at 0, a tie in
# `max` goes to the second argument (so `max(x, 0)` is torch's ReLU), and one in `min` to the first.
Base.sign(x::TracedNumber) = ifelse(x < 0, -one(x), ifelse(x > 0, one(x), stop_gradient(x)))
Base.abs(x::TracedNumber) = x * sign(x)
Base.abs(x::TracedNumber{Bool}) = x
Base.max(x::TracedNumber, y::TracedNumber) = ifelse((x <= y) | isnan(y), y, x)
Base.min(x::TracedNumber, y::TracedNumber) = ifelse((y < x) | isnan(y), y, x)

function Base.clamp(x::TracedNumber, low::Real, high::Real)
    x, low, high = promote(x, low, high)
    return ifelse(x > high, high, ifelse(x < low, low, x))
end
