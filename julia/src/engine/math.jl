# Functions of one argument on whole vectors, within a few units in the last place. Polynomials are
# Taylor series on a reduced range, but for `erf`'s.

const Singles{W} = Vec{W, Float32}
const Doubles{W} = Vec{W, Float64}
const Floats = Union{Singles, Doubles}

"Whichever of two constants is meant for the precision of the vector."
@inline by_precision(::Singles, single, _) = single
@inline by_precision(::Doubles, _, double) = double

"The bits of each lane, as an integer of the same size."
@inline raw_bits(x::Floats) = bits_as(by_precision(x, Int32, Int64), x)
@inline from_bits(x::Vec{W, Int32}) where {W} = bits_as(Float32, x)
@inline from_bits(x::Vec{W, Int64}) where {W} = bits_as(Float64, x)

@inline horner(x::V, last::Real) where {V <: Vec} = V(last)
@inline horner(x::V, first::Real, rest::Vararg{Real, N}) where {V <: Vec, N} = muladd(
    horner(x, rest...),
    x,
    V(first),
)

"A long polynomial. Its even and odd terms are summed apart, which halves the latency."
@generated function polynomial(x::V, terms::NTuple{N, Float64}) where {V <: Vec, N}
    chain(i) = i + 2 > N ? :(V(terms[$i])) : :(muladd($(chain(i + 2)), square, V(terms[$i])))
    return quote
        $(Expr(:meta, :inline))
        square = x * x
        muladd(muladd($(chain(3)), x, $(chain(2))), x, V(terms[1]))
    end
end

# NaN passes through both.
@inline at_most(x::V, limit::Real) where {V <: Vec} = select(limit < x, V(limit), x)
@inline at_least(x::V, limit::Real) where {V <: Vec} = select(x < limit, V(limit), x)

# log(2) in two parts, the first so short that its multiples are exact.
const LN2_SINGLE = (45426 / 2^16, log(2) - 45426 / 2^16)
const LN2_DOUBLE = (2977044472 / 2^32, -4.2009150726810846e-11)
@inline ln2_parts(x::Floats) = by_precision(x, LN2_SINGLE, LN2_DOUBLE)

"Adding this rounds a float to an integer, which can then be read from the sum's low bits."
@inline rounder(x::V) where {V <: Floats} = V(by_precision(x, 1.5 * 2^23, 1.5 * 2^52))

# Conversions of whole numbers below 2^51. Before AVX-512, x86 has none for vectors of Int64s.
@inline small_float(k::Vec{W, Int32}) where {W} = cast(Float32, k)
@inline function small_float(k::Vec{W, Int64}) where {W}
    offset = rounder(zero(Doubles{W}))
    return from_bits(k + raw_bits(offset)) - offset
end
@inline small_integer(x::Floats) = raw_bits(x + rounder(x)) - raw_bits(rounder(x))

"The integer nearest to `x / log(2)`, as an integer and as a float."
@inline function doublings(x::V) where {V <: Floats}
    rounded = muladd(x, V(1 / log(2)), rounder(x))
    return raw_bits(rounded) - raw_bits(rounder(x)), rounded - rounder(x)
end

const EXP_SERIES = ntuple(i -> 1 / factorial(i + 1), 12)

"`(exp(r) - 1 - r) / r^2`, for `r` up to `log(2) / 2` in size."
@inline exp_tail(r::Singles) = horner(r, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040)
@inline exp_tail(r::Doubles) = polynomial(r, EXP_SERIES)

"`k` and `p` with `exp(x) = 2^k (1 + p)`."
@inline function split_exp(x::V) where {V <: Floats}
    (k, n), (high, low) = doublings(x), ln2_parts(x)
    r = muladd(n, V(-low), muladd(n, V(-high), x))
    return k, muladd(r * r, exp_tail(r), r)
end

@inline power_of_two(k::Vec{W, Int32}) where {W} = from_bits((k + 127) << 23)
@inline power_of_two(k::Vec{W, Int64}) where {W} = from_bits((k + 1023) << 52)

"`x * 2^k`, in two steps so that it can reach infinity and zero."
@inline scaled(x::Floats, k::Vec) = x * power_of_two(k >> 1) * power_of_two(k - (k >> 1))

"`x`, or a number at which `exp` has already overflowed or vanished."
@inline function within_exp(x::Floats)
    return at_most(at_least(x, by_precision(x, -104, -746)), by_precision(x, 89, 710))
end

@inline function vexp(x::Floats)
    k, p = split_exp(within_exp(x))
    return scaled(p + 1, k)
end

"`exp(x)` for `x` from -88 (for Float64, -709) to 0. What would be subnormal may be 0."
@inline function falling_exp(x::Floats)
    k, p = split_exp(x)
    return (p + 1) * power_of_two(k)
end

@inline function vexpm1(x::Floats)
    # Past this, one of `exp(x)` and 1 is lost beside the other.
    far = by_precision(x, 20, 40)
    k, p = split_exp(at_most(at_least(x, -far), by_precision(x, 89, 710)))
    unit = power_of_two(k)
    return copysign(select(x < far, muladd(unit, p, unit - 1), scaled(p + 1, k)), x)
end

"`n` and `f` with `x = 2^n (1 + f)`, where `1 + f` is in [√½, √2)."
@inline function split_log(x::V) where {V <: Floats}
    width = by_precision(x, 23, 52)
    k = (raw_bits(x) - raw_bits(V(sqrt(0.5)))) >> width
    return small_float(k), from_bits(raw_bits(x) - (k << width)) - 1
end

const LOG_SERIES = ntuple(i -> 2 / (2i + 1), 10)

"`result` where `x` is positive and finite, and otherwise the logarithm of `x`."
@inline function with_log_edges(result::V, x::V) where {V <: Floats}
    return select(0 < x, select(x < Inf, result, x), select(x == V(0), V(-Inf), V(NaN)))
end

@inline function vlog(x::V) where {V <: Floats}
    # log(1 + f) = 2 atanh(s).
    (n, f), (high, low) = split_log(x), ln2_parts(x)
    s = f / (f + 2)
    series = x isa Singles ?
        horner(s * s, 2 / 3, 2 / 5, 2 / 7, 2 / 9) :
        polynomial(s * s, LOG_SERIES)
    result = muladd(n, V(high), muladd(n, V(low), muladd(s, s * s * series - f, f)))
    return with_log_edges(result, x)
end

@inline function vlog1p(x::V) where {V <: Floats}
    # The second term restores what rounding 1 + x lost.
    u = x + 1
    lost = select((0 < u) & (u < by_precision(x, 1.0e7, 4.0e15)), (x - (u - 1)) / u, V(0))
    return copysign(vlog(u) + lost, x)
end

@inline function vtanh(x::V) where {V <: Floats}
    k, p = split_exp(at_most(abs(x), by_precision(x, 10, 20)) * 2)
    unit = power_of_two(k)
    e, small = muladd(unit, p, unit - 1), abs(x) < 0.6f0
    ratio = select(small, e, V(2)) / (e + 2)
    return copysign(select(small, ratio, 1 - ratio), x)
end

@inline function vsigmoid(x::V) where {V <: Floats}
    small = falling_exp(at_least(-abs(x), by_precision(x, -88, -709)))
    return select(x < 0, small, V(1)) / (small + 1)
end

# Weighted least-squares fits of erf(√t) / √t for t in [0, 1], and of log(erfc(1 + t)) for t in [0,
# 3].
const ERF_NEAR = (
    1.1283791,
    -0.37612626,
    0.112835824,
    -0.026853692,
    0.005188099,
    -0.0008008189,
    7.847259e-5,
)
const ERF_TAIL = (
    -1.8496056,
    -2.6389644,
    -0.84314585,
    -0.041395828,
    0.009723219,
    -0.0017103663,
    0.00015727688,
)

@inline function verf(x::Singles)
    far = 1 - falling_exp(horner(at_most(abs(x), 4) - 1, ERF_TAIL...))
    return select(abs(x) < 1, x * horner(x * x, ERF_NEAR...), copysign(far, x))
end

# The same for Float64, but of erf(√t) / √t - 1, and for t in [0, 5] in the tail.
const ERF_NEAR_DOUBLE = (
    0.12837916709551256,
    -0.37612638903183543,
    0.1128379167094513,
    -0.026866170643256995,
    0.005223977607269946,
    -0.0008548325982543225,
    0.00012055295112667001,
    -1.4924740785377576e-5,
    1.6447471190594618e-6,
    -1.6208829856810202e-7,
    1.3721520406351094e-8,
    -7.798543850549947e-10,
)
const ERF_TAIL_DOUBLE = (
    -1.8496055099332482,
    -2.638967514234774,
    -0.8431072563595189,
    -0.04156109802287847,
    0.010033825155789947,
    -0.001977901069819959,
    0.00023731584793460148,
    2.629792651342566e-5,
    -2.7202035714417133e-5,
    9.67559246935719e-6,
    -2.1361646031158678e-6,
    2.0790978816541078e-7,
    5.6356065411544016e-8,
    -3.2755559729380634e-8,
    8.348401073435297e-9,
    -1.2889226280990317e-9,
    1.1615723980043509e-10,
    -4.716010069607186e-12,
)

@inline function verf(x::Doubles)
    far = 1 - falling_exp(polynomial(at_most(abs(x), 6) - 1, ERF_TAIL_DOUBLE))
    return select(abs(x) < 1, muladd(x, polynomial(x * x, ERF_NEAR_DOUBLE), x), copysign(far, x))
end

"""
`(quadrant, sin(r), cos(r))` with `x = r + quadrant * π/2`, for `x` below 10^6. The range is reduced
with more bits of π than `x` has.
"""
@inline function quarter_turns(x::Singles)
    wide = cast(Float64, x)
    turns = round(wide * (2 / π))
    r = cast(Float32, wide - turns * (π / 2))
    sine = muladd(r * r * r, horner(r * r, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880), r)
    cosine = horner(r * r, 1, -1 / 2, 1 / 24, -1 / 720, 1 / 40320, -1 / 3628800)
    return cast(Int32, turns), sine, cosine
end

const HALF_PI_PARTS = (π / 2, 6.123233995736766e-17, -1.4973849048591698e-33)
const SINE_SERIES = ntuple(i -> (-1)^i / factorial(2i + 1), 8)
const COSINE_SERIES = ntuple(i -> (-1)^(i - 1) / factorial(2i - 2), 9)

@inline function quarter_turns(x::V) where {V <: Doubles}
    turns, (high, middle, low) = round(x * (2 / π)), HALF_PI_PARTS
    r = fma(turns, V(-low), fma(turns, V(-middle), fma(turns, V(-high), x)))
    sine = muladd(r * r * r, polynomial(r * r, SINE_SERIES), r)
    return small_integer(turns), sine, polynomial(r * r, COSINE_SERIES)
end

"`sin(x + quarters * π/2)`. Huge arguments go to the scalar function `exact`."
@inline function shifted_sine(x::Floats, quarters::Int, exact::F) where {F}
    turns, sine, cosine = quarter_turns(x)
    quadrant = turns + quarters
    value = select((quadrant & 1) < 1, sine, cosine)
    value = select((quadrant & 2) < 1, value, -value)
    huge = 1.0f6 < abs(x)
    return fold(|, huge) ? select(huge, lanewise(exact, x), value) : value
end

@inline vsin(x::Floats) = select(x == zero(typeof(x)), x, shifted_sine(x, 0, IR.real_sin))
@inline vcos(x::Floats) = shifted_sine(x, 1, IR.real_cos)
