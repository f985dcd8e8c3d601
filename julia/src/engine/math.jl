# Float32 functions on whole vectors, within a few units in the last place. Polynomials are Taylor
# series on a reduced range, but for `erf`'s. Float64 uses the scalar functions, lane by lane.

const Singles{W} = Vec{W, Float32}

@inline horner(x::V, last::Real) where {V <: Vec} = V(last)
@inline horner(x::V, first::Real, rest::Vararg{Real, N}) where {V <: Vec, N} = muladd(
    horner(x, rest...),
    x,
    V(first),
)

# NaN passes through both.
@inline at_most(x::V, limit::Real) where {V <: Vec} = select(limit < x, V(limit), x)
@inline at_least(x::V, limit::Real) where {V <: Vec} = select(x < limit, V(limit), x)

# log(2) in two parts, the first so short that its multiples are exact.
const LN2_HIGH = 45426 / 2^16
const LN2_LOW = log(2) - LN2_HIGH

"Adding this rounds a float to an integer, which can then be read from the sum's low bits."
const ROUNDER = 1.5f0 * 2^23

"`k` and `p` with `exp(x) = 2^k (1 + p)`."
@inline function split_exp(x::V) where {V <: Singles}
    rounded = muladd(x, V(1 / log(2)), V(ROUNDER))
    k = rounded - ROUNDER
    r = muladd(k, V(-LN2_LOW), muladd(k, V(-LN2_HIGH), x))
    return bits_as(Int32, rounded) - reinterpret(Int32, ROUNDER),
        muladd(r * r, horner(r, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040), r)
end

@inline power_of_two(k::Vec{W, Int32}) where {W} = bits_as(Float32, (k + 127) << 23)

"`x * 2^k`, in two steps so that it can reach infinity and zero."
@inline scaled(x::Singles, k::Vec) = x * power_of_two(k >> 1) * power_of_two(k - (k >> 1))

@inline function vexp(x::Singles)
    k, p = split_exp(at_most(at_least(x, -104), 89))
    return scaled(p + 1, k)
end

"`exp(x)` for `x` from -88 to 0. What would be subnormal may be 0."
@inline function falling_exp(x::Singles)
    k, p = split_exp(x)
    return (p + 1) * power_of_two(k)
end

@inline function vexpm1(x::Singles)
    k, p = split_exp(at_most(at_least(x, -20), 89))
    unit = power_of_two(k)
    return select(x < 20, muladd(unit, p, unit - 1), scaled(p + 1, k))
end

@inline function vlog(x::V) where {V <: Singles}
    # x = 2^k m with m in [√½, √2), and log(m) = 2 atanh(s).
    k = (bits_as(Int32, x) - reinterpret(Int32, sqrt(0.5f0))) >> 23
    f = bits_as(Float32, bits_as(Int32, x) - (k << 23)) - 1
    s, n = f / (f + 2), cast(Float32, k)
    tail = s * s * horner(s * s, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
    result = muladd(n, V(LN2_HIGH), muladd(n, V(LN2_LOW), muladd(s, tail - f, f)))
    return select(0 < x, select(x < Inf32, result, x), select(x == V(0), V(-Inf32), V(NaN32)))
end

@inline function vlog1p(x::V) where {V <: Singles}
    # The second term restores what rounding 1 + x lost.
    u = x + 1
    return vlog(u) + select((0 < u) & (u < 1.0f7), (x - (u - 1)) / u, V(0))
end

@inline function vtanh(x::V) where {V <: Singles}
    k, p = split_exp(at_most(abs(x), 10) * 2)
    unit = power_of_two(k)
    e, small = muladd(unit, p, unit - 1), abs(x) < 0.6f0
    ratio = select(small, e, V(2)) / (e + 2)
    return copysign(select(small, ratio, 1 - ratio), x)
end

@inline function vsigmoid(x::V) where {V <: Singles}
    small = falling_exp(at_least(-abs(x), -88))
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

"`sin(x + quarters * π/2)`. The range is reduced in Float64, which is exact enough below 10^6."
@inline function shifted_sine(x::V, quarters::Int, exact::F) where {V <: Singles, F}
    wide = cast(Float64, x)
    turns = round(wide * (2 / π))
    r, quadrant = cast(Float32, wide - turns * (π / 2)), cast(Int32, turns) + quarters
    sine = muladd(r * r * r, horner(r * r, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880), r)
    cosine = horner(r * r, 1, -1 / 2, 1 / 24, -1 / 720, 1 / 40320, -1 / 3628800)
    value = select((quadrant & 1) < 1, sine, cosine)
    value = select((quadrant & 2) < 1, value, -value)
    huge = 1.0f6 < abs(x)
    return fold(|, huge) ? select(huge, lanewise(exact, x), value) : value
end

@inline vsin(x::Singles) = shifted_sine(x, 0, IR.real_sin)
@inline vcos(x::Singles) = shifted_sine(x, 1, IR.real_cos)
