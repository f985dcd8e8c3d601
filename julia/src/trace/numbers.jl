# Base's functions on traced numbers. Types promote as they do on ordinary numbers.

for F in (TracedFloat, TracedInteger)
    @eval begin
        function Base.promote_rule(::Type{$F{T}}, ::Type{S}) where {T, S <: Real}
            return number_type(promoted_type(T, S))
        end
        # Base has rules of its own for these against every number.
        Base.promote_rule(::Type{S}, ::Type{$F{T}}) where {S <: AbstractIrrational, T} = float($F{
            T,
        })
        Base.promote_rule(::Type{Rational{S}}, ::Type{$F{T}}) where {S <: Integer, T} = float($F{T})

        $F{T}(x::Real) where {T} = as_number($F{T}, x)
        $F{T}(x::Rational) where {T} = as_number($F{T}, x)
        $F{T}(x::$F{T}) where {T} = x
        Base.float(::Type{$F{T}}) where {T} = TracedFloat{float(T)}
    end
    for name in (:eps, :floatmin, :floatmax, :typemin, :typemax)
        @eval Base.$name(::Type{$F{T}}) where {T} = $F{T}($name(T))
    end
end

promoted_type(::Type{T}, ::Type{<:TracedNumber{S}}) where {T, S} = promote_type(T, S)
promoted_type(::Type{T}, ::Type{S}) where {T, S} = S <: Native ?
    promote_type(T, S) :
    element_type(S <: Union{Rational, AbstractIrrational} ? float(T) : promote_type(T, S))

plain_type(::Type{<:TracedNumber{T}}) where {T} = T

function as_number(::Type{F}, x::Real) where {F}
    t, T = current_trace(), plain_type(F)
    return F(t, x isa TracedNumber ? converted!(t, id_of(t, x), T) : push_number!(t, T(x)))
end

"""
`T(x)`, which stays traced. A method such as `f(n::Integer) = f(Int(n))` would so call itself
without end. That shows as one value being converted again and again, with nothing recorded.
"""
function traced_as(::Type{T}, x::TracedNumber) where {T}
    t, (id, entries, count) = x.trace, x.trace.conversions
    count = id == x.id && entries == length(t.entries) ? count + 1 : 0
    count < 1000 || throw(TypeError(:typeassert, T, x))
    t.conversions = (x.id, length(t.entries), count)
    return number_type(T)(x)
end

for T in (Float32, Float64)
    @eval (::Type{$T})(x::TracedNumber) = traced_as($T, x)
end
Base.float(x::TracedFloat{T}) where {T} = traced_as(T, x)
Base.float(x::TracedInteger) = Float64(x)

for I in (:Int32, :Int64)
    @eval Base.$I(x::TracedInteger) = traced_as($I, x)
    @eval Base.trunc(::Type{$I}, x::TracedNumber) = TracedInteger{$I}(x)
    for name in (:floor, :ceil, :round)
        @eval Base.$name(::Type{$I}, x::TracedNumber) = trunc($I, $name(x))
    end
end

function elementwise(::Type{F}, op::Symbol, operands::Vararg{TracedNumber, N}) where {F, N}
    t = current_trace()
    ids = ntuple(i -> id_of(t, operands[i]), Val(N))
    return F(t, record!(Elementwise(op), t, op, NONE, ids))
end

struct Elementwise
    op::Symbol
end
(build::Elementwise)(nodes::Vector{Node})::Node = IR.apply(build.op, nodes)

unary(op::Symbol, x::F) where {F} = elementwise(F, op, x)
binary(op::Symbol, x::F, y::F) where {F <: TracedNumber} = elementwise(F, op, x, y)
binary(op::Symbol, x::Real, y::Real) = binary(op, promote(x, y)...)

"Arithmetic counts `Bool`s as `Int`s."
countable(x::Real) = x
countable(x::TracedBool) = Int64(x)
function arithmetic(op::Symbol, x::Real, y::Real)
    a, b = promote(x, y)
    return binary(op, countable(a), countable(b))
end
compared(op::Symbol, x::F, y::F) where {F} = elementwise(TracedBool, op, x, y)

"Define `name` on two traced integers, or one and an ordinary integer. Base would wrap them."
macro on_integers(name, body)
    sides = ((TracedInteger, TracedInteger), (TracedInteger, Integer), (Integer, TracedInteger))
    return esc(Expr(:block, (:(Base.$name(x::$a, y::$b) = $body) for (a, b) in sides)...))
end

for (name, op) in (:+ => :add, :- => :subtract, :* => :multiply)
    @eval Base.$name(x::TracedFloat{T}, y::TracedFloat{T}) where {T} = binary(
        $(QuoteNode(op)),
        x,
        y,
    )
    @eval @on_integers $name arithmetic($(QuoteNode(op)), x, y)
end
Base.:-(x::TracedNumber) = unary(:negate, countable(x))
Base.:/(x::TracedFloat{T}, y::TracedFloat{T}) where {T} = binary(:divide, x, y)
# `mean` divides its first term by 1, which would set that one apart from the rest of its batch.
Base.:/(x::TracedFloat, y::Int) = y == 1 ? x : x / oftype(x, y)

# As in Base, `false` is a zero that beats NaN. Base would branch on an ordinary `Bool`, so that
# examples with different labels would not be batched together.
Base.:*(x::TracedBool, y::TracedFloat) = ifelse(x, y, zero(y))
Base.:*(x::TracedFloat, y::TracedBool) = y * x
Base.:*(x::Bool, y::TracedFloat) = TracedBool(x) * y
Base.:*(x::TracedFloat, y::Bool) = TracedBool(y) * x
Base.:*(x::TracedBool, y::TracedBool) = x & y
Base.:+(x::Bool, y::TracedFloat) = oftype(y, x) + y
Base.:+(x::TracedFloat, y::Bool) = y + x

Base.:^(x::TracedFloat{T}, y::TracedFloat{T}) where {T} = binary(:power, x, y)
for base in (TracedFloat, TracedInteger, Float32, Float64, Int32, Int64)
    @eval Base.:^(x::$base, y::TracedInteger) = binary(:power, x, y)
end
Base.:^(x::TracedInteger, y::Bool) = x^Int(y)
Base.:^(::Irrational{:ℯ}, y::TracedInteger) = exp(y)

for F in (TracedFloat, TracedInteger)
    @eval function Base.:^(x::$F, n::Integer)
        n < 0 && return inv(x^-n)
        n <= 1 && return n == 0 ? one(x) : x
        half = x^(n ÷ 2)
        return isodd(n) ? half * half * x : half * half
    end

    @eval Base.:(==)(x::$F{T}, y::$F{T}) where {T} = compared(:equal, x, y)
    @eval Base.:<(x::$F{T}, y::$F{T}) where {T} = compared(:less, countable(x), countable(y))
    @eval Base.:<=(x::$F{T}, y::$F{T}) where {T} = compared(:less_equal, countable(x), countable(y))
    # Kinks are spelled as selections, which fixes their gradients: a tie in `max` goes to the
    # second argument (so `max(x, 0)` is torch's ReLU), and one in `min` to the first.
    @eval Base.max(x::$F{T}, y::$F{T}) where {T} = ifelse((x <= y) | isnan(y), y, x)
    @eval Base.min(x::$F{T}, y::$F{T}) where {T} = ifelse((y < x) | isnan(y), y, x)
    @eval function Base.clamp(x::$F, low::Real, high::Real)
        x, low, high = promote(x, low, high)
        return ifelse(x > high, high, ifelse(x < low, low, x))
    end
end

for name in (:sqrt, :exp, :expm1, :log, :log1p, :tanh, :sin, :cos)
    @eval Base.$name(x::TracedFloat) = unary($(QuoteNode(name)), x)
end
IR.erf(x::TracedNumber) = unary(:erf, float(x))
IR.sigmoid(x::TracedFloat) = unary(:sigmoid, x)
IR.sigmoid(x::TracedInteger) = IR.sigmoid(float(x))
Base.fma(x::TracedFloat{T}, y::TracedFloat{T}, z::TracedFloat{T}) where {T} = x * y + z
Base.tan(x::TracedFloat) = sin(x) / cos(x)
Base.sincos(x::TracedFloat) = sin(x), cos(x)
Base.sinh(x::TracedFloat) = (expm1(x) - expm1(-x)) / 2
Base.cosh(x::TracedFloat) = (exp(x) + exp(-x)) / 2
Base.log2(x::TracedFloat) = log(x) / oftype(x, log(2))
Base.log10(x::TracedFloat) = log(x) / oftype(x, log(10))
Base.exp2(x::TracedFloat) = 2^x
Base.exp10(x::TracedFloat) = 10^x
Base.cbrt(x::TracedFloat) = odd(y -> y^oftype(y, 1 / 3), x)

Base.atan(y::TracedFloat{T}, x::TracedFloat{T}) where {T} = binary(:atan2, y, x)
Base.atan(x::TracedFloat) = atan(x, one(x))
Base.asin(x::TracedFloat) = atan(x, sqrt((1 - x) * (1 + x)))
Base.acos(x::TracedFloat) = atan(sqrt((1 - x) * (1 + x)), x)
Base.atanh(x::TracedFloat) = (log1p(x) - log1p(-x)) / 2
Base.asinh(x::TracedFloat) = odd(y -> log1p(y + y * (y / (1 + hypot(one(y), y)))), x)
Base.acosh(x::TracedFloat) = log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1))

"The odd function that is `f` from 0 upwards. Unlike `sign(x) * f(abs(x))`, it has a slope at 0."
function odd(@nospecialize(f), x::TracedFloat)
    y = f(ifelse(x < 0, -x, x))
    return ifelse(x < 0, -y, y)
end

"The Euclidean length, scaled so that no square overflows. Its slope at the origin is 0."
function scaled_length(values::Real...)
    xs = map(float, promote(values...))
    largest = stop_gradient(reduce(max, map(abs, xs)))
    is_scaled = (largest > 0) & isfinite(largest)
    scale = ifelse(is_scaled, largest, one(largest))
    squares = sum(x -> abs2(ifelse(is_scaled, x, one(x)) / scale), xs)
    return ifelse(is_scaled, scale * sqrt(squares), largest)
end
Base.hypot(x::TracedNumber, y::Real, rest::Real...) = scaled_length(x, y, rest...)
Base.hypot(x::Native, y::TracedNumber, rest::Real...) = scaled_length(x, y, rest...)

Base.floor(x::TracedFloat) = unary(:floor, x)
Base.ceil(x::TracedFloat) = -floor(-x)
Base.trunc(x::TracedFloat) = ifelse(x < 0, ceil(x), floor(x))
function Base.round(x::TracedFloat; digits::Integer = 0)
    digits == 0 && return unary(:round, x)
    return round(x * oftype(x, 10.0^digits)) / oftype(x, 10.0^digits)
end

for (name, op) in (:div => :quotient, :rem => :remainder, :& => :and, :| => :or, :xor => :xor)
    @eval @on_integers $name binary($(QuoteNode(op)), x, y)
end
@on_integers fld div(x, y) - (mod(x, y) != rem(x, y))
@on_integers cld fld(x, y) + (rem(x, y) != 0)
@on_integers mod floored_remainder(promote(x, y)...)
Base.rem(x::TracedFloat{T}, y::TracedFloat{T}) where {T} = binary(:fmod, x, y)
Base.mod(x::TracedFloat{T}, y::TracedFloat{T}) where {T} = floored_remainder(x, y)

function floored_remainder(x::TracedNumber, y::TracedNumber)
    rest = rem(x, y)
    return ifelse((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
end

Base.:>>>(x::TracedInteger, by::Int) = binary(:shift_right, x, oftype(x, by))
IR.mix(key::TracedInteger, index::Real) = binary(:mix, key, index)
Base.:!(x::TracedBool) = xor(x, true)
Base.iseven(x::TracedInteger) = rem(x, 2) == 0
Base.isodd(x::TracedInteger) = rem(x, 2) != 0

Base.isnan(x::TracedFloat) = compared(:unequal, x, x)
Base.isnan(::TracedInteger) = false
Base.isfinite(x::TracedFloat) = x - x == zero(x)
Base.isinf(x::TracedFloat) = !isfinite(x) & !isnan(x)

selected(nodes::Vector{Node})::Node = IR.select(nodes[1], nodes[2], nodes[3])

function Base.ifelse(condition::TracedBool, yes::F, no::F) where {F <: TracedNumber}
    t = current_trace()
    ids = id_of(t, condition), id_of(t, yes), id_of(t, no)
    return F(t, record!(selected, t, :select, NONE, ids))
end
function Base.ifelse(condition::TracedBool, yes::Real, no::Real)
    F = promote_type(TracedBool, typeof(yes), typeof(no))
    return ifelse(condition, F(yes), F(no))
end
function Base.ifelse(condition::TracedBool, yes::AbstractArray, no::AbstractArray)
    size(yes) == size(no) || throw(DimensionMismatch("the sides of `ifelse` need equal sizes"))
    return ifelse.(condition, yes, no)
end

# `abs` has slope 0 at 0.
for F in (TracedFloat, TracedInteger)
    @eval Base.sign(x::$F) = ifelse(x < 0, -one(x), ifelse(x > 0, one(x), stop_gradient(x)))
    @eval Base.abs(x::$F) = x * sign(x)
end
Base.abs(x::TracedBool) = x
