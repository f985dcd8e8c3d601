# Powers, angles and remainders on whole vectors. Their special cases are those of C's library.

@inline truncated(x::Floats) = copysign(floor(abs(x)), x)

# A pair `(high, low)` stands for the sum of two floats, and has twice the precision (Dekker 1971).

"`a + b` as a pair. `a` is 0, or at least as large as `b`."
@inline exact_sum(a::V, b::V) where {V <: Floats} = a + b, b - ((a + b) - a)
@inline exact_product(a::V, b::V) where {V <: Floats} = a * b, fma(a, b, -(a * b))

const TWO_THIRDS = (2 / 3, 3.700743415417188e-17)
const LONG_LOG_SERIES = ntuple(i -> 2 / (2i + 3), 11)

"`log(x)` as a pair, to 64 bits. A power multiplies its error by up to 709."
@inline function long_log(x::V) where {V <: Doubles}
    # log(1 + f) = 2s + 2s³/3 + s⁵ (2/5 + …), where s = f / (2 + f).
    n, f = split_log(x)
    below, below_low = exact_sum(V(2), f)
    inverse = 1 / below
    s = f * inverse
    s_low = (fma(-s, below, f) - s * below_low) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    third, third_low = exact_product(cube, V(TWO_THIRDS[1]))
    rest = muladd(square, polynomial(square, LONG_LOG_SERIES), V(TWO_THIRDS[2]))
    # `s_low` counts by the series' slope, which is 2 / (1 - s²).
    small = muladd(s_low, horner(square, 2, 2, 2), third_low)
    small = muladd(muladd(square_low, s, cube_low), V(TWO_THIRDS[1]), small)
    high, first_low = exact_sum(n * LN2_DOUBLE[1], s + s)
    high, second_low = exact_sum(high, third)
    low = muladd(n, V(LN2_DOUBLE[2]), first_low + second_low + small)
    return exact_sum(high, muladd(cube, rest, low))
end

"""
`x^y` for `x` of at least 0. Only its last rounding counts for much, so a result that a float can
hold, such as `10^3`, is exact.
"""
@inline function unsigned_power(x::V, y::V) where {V <: Doubles}
    logarithm, log_low = long_log(x)
    z, z_low = exact_product(y, with_log_edges(logarithm, x))
    z_low = select(abs(z) < 746, muladd(y, log_low, z_low), V(0))
    z = within_exp(z)
    k, n = doublings(z)
    r, r_low = exact_sum(muladd(n, V(-LN2_DOUBLE[1]), z), muladd(n, V(-LN2_DOUBLE[2]), z_low))
    high, low = exact_sum(V(1), r)
    return scaled(high + muladd(r * r, exp_tail(r), muladd(r_low, high, low)), k)
end

@inline function unsigned_power(x::V, y::V) where {V <: Singles}
    k, p = split_exp(at_most(at_least(cast(Float64, y) * vlog(cast(Float64, x)), -110), 90))
    return cast(Float32, (p + 1) * power_of_two(k))
end

@inline function vpower(x::V, y::V) where {V <: Floats}
    size = select((abs(x) == V(1)) & (y == y), V(1), unsigned_power(abs(x), y))
    is_whole, is_even = floor(y) == y, floor(y * 0.5) == y * 0.5
    signed = select(is_whole, select(is_even, size, copysign(size, x)), size)
    has_no_root = (x < 0) & (-Inf < x) & differs(floor(y), y)
    return select((x == V(1)) | (y == V(0)), V(1), select(has_no_root, V(NaN), signed))
end

# Weighted least-squares fits of (atan(√t) / √t - 1) / t for t in [0, 1/4].
const ATAN_SINGLE = (
    -0.33333272297880967,
    0.19995492290349168,
    -0.14188850658467136,
    0.10221438082609058,
    -0.05228257766289078,
)
const ATAN_DOUBLE = (
    -0.33333333333333276,
    0.19999999999963697,
    -0.14285714280859216,
    0.11111110827063403,
    -0.09090899930044542,
    0.07692125393239516,
    -0.06664285128756879,
    0.058612241523871615,
    -0.05133946516140484,
    0.04217484846715159,
    -0.027897641749701527,
    0.01041972127950527,
)

@inline function vatan2(y::V, x::V) where {V <: Floats}
    is_steep = abs(x) < abs(y)
    a, b = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    # Past 1/2, atan(a / b) = π/4 + atan((a - b) / (a + b)). The scale keeps both in range.
    is_wide, scale = (b < a + a) | (a == V(Inf)), select(b < 1, V(2.0^60), V(0.25))
    above = select(is_wide, a * scale - b * scale, a)
    t = select(a == b, V(0), above / select(is_wide, a * scale + b * scale, b))
    series = polynomial(t * t, by_precision(x, ATAN_SINGLE, ATAN_DOUBLE))
    angle = muladd(t * t * t, series, t) + select(is_wide, V(π / 4), V(0))
    angle = select(is_steep, π / 2 - angle, angle)
    return copysign(select(raw_bits(x) < 0, Float64(π) - angle, angle), y)
end

"Exact. Lanes whose quotient is too large, or whose rest could be subnormal, go one by one."
@inline function vfmod(x::Vec{W, T}, y::Vec{W, T}) where {W, T <: Float}
    a, b = abs(x), abs(y)
    times = floor(a / b)
    # Rounding can make the quotient one too large.
    rest = fma(-times, b, a)
    result = copysign(select(rest < 0, rest + b, rest), x)
    is_hard = (1 / eps(T) <= times) | (b < floatmin(T) / eps(T)) | (floatmax(T) < b)
    # A zero divisor has given NaN already, and fills the lanes past an array's end.
    is_hard = is_hard & (0 < b)
    return fold(|, is_hard) ? select(is_hard, lanewise(rem, x, y), result) : result
end

# Processors divide no vectors of integers, but a Float64 quotient of small ones truncates exactly.

@inline function vquotient(x::V, y::V) where {W, V <: Vec{W, Int32}}
    ratio = cast(Int32, cast(Float64, x) / cast(Float64, y))
    return select(y == V(0), V(-1), select(y == V(-1), -x, ratio))
end

@inline function vquotient(x::V, y::V) where {W, V <: Vec{W, Int64}}
    if fold(|, ((x + 2^50) | (y + 2^50)) >>> 51) != 0
        return Vec(ntuple(@inline(i -> VecElement(IR.quotient(x[i], y[i]))), Val(W)))
    end
    return select(y == V(0), V(-1), small_integer(truncated(small_float(x) / small_float(y))))
end

@inline vremainder(x::V, y::V) where {V <: Vec} = x - vquotient(x, y) * y
