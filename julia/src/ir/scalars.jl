# The elementwise operations and the reductions, as functions of plain numbers. `Operations` makes a
# record of each row, and the engine a loop.

"What sets one elementwise operation apart from the others."
struct Scalar
    "Its StableHLO name, or a comparison's direction. Empty if StableHLO has no such operation."
    spelling::String
    arity::Int
    "The element types that it takes."
    types::Vector{DataType}
    "What it computes, on plain numbers. It never throws."
    reference::Function
end

const FLOATS = DataType[Float32, Float64]
const INTEGERS = DataType[Int32, Int64]
const NUMBERS = [FLOATS; INTEGERS]
const BITS = [Bool; INTEGERS]
const ALL_TYPES = [Bool; NUMBERS]

"The error function."
erf(x::Float64) = ccall((:erf, Base.Math.libm), Float64, (Float64,), x)
erf(x::Float32) = Float32(erf(Float64(x)))

"The logistic function, `1 / (1 + exp(-x))`."
function sigmoid(x::AbstractFloat)
    small = exp(-abs(x))
    return (x < 0 ? small : one(x)) / (1 + small)
end

const GOLDEN = 0x9e3779b97f4a7c15 % Int64
const MIX_FIRST = 0xbf58476d1ce4e5b9 % Int64
const MIX_SECOND = 0x94d049bb133111eb % Int64

"Number `index`, from 0, of the SplitMix64 stream that starts at `key` (Steele et al. 2014)."
@inline function mix(key, index)
    z = key + (index + 1) * GOLDEN
    z = xor(z, z >>> 30) * MIX_FIRST
    z = xor(z, z >>> 27) * MIX_SECOND
    return xor(z, z >>> 31)
end

nan_if(outside::Bool, f::F, x::T) where {F, T} = outside ? T(NaN) : f(x)
real_log(x::AbstractFloat) = nan_if(x < 0, log, x)
real_log1p(x::AbstractFloat) = nan_if(x < -1, log1p, x)
real_sqrt(x::AbstractFloat) = nan_if(x < 0, sqrt, x)
real_sin(x::AbstractFloat) = nan_if(isinf(x), sin, x)
real_cos(x::AbstractFloat) = nan_if(isinf(x), cos, x)
function real_pow(x::T, y::T) where {T <: AbstractFloat}
    return T(ccall((:pow, Base.Math.libm), Float64, (Float64, Float64), x, y))
end

# Division by zero and overflow give XLA's results.
quotient(x::T, y::T) where {T <: Integer} = y == 0 ? -one(T) : y == -1 ? -x : div(x, y)
remainder(x::T, y::T) where {T <: Integer} = y == 0 ? x : y == -1 ? zero(T) : rem(x, y)
shift_right(x::T, by::T) where {T <: Integer} = x >>> unsigned(by)

const ELEMENTWISE = Dict{Symbol, Scalar}(
    :add => Scalar("stablehlo.add", 2, NUMBERS, +),
    :subtract => Scalar("stablehlo.subtract", 2, NUMBERS, -),
    :multiply => Scalar("stablehlo.multiply", 2, NUMBERS, *),
    :divide => Scalar("stablehlo.divide", 2, FLOATS, /),
    :negate => Scalar("stablehlo.negate", 1, NUMBERS, -),
    :power => Scalar("stablehlo.power", 2, FLOATS, real_pow),
    :sqrt => Scalar("stablehlo.sqrt", 1, FLOATS, real_sqrt),
    :exp => Scalar("stablehlo.exponential", 1, FLOATS, exp),
    :expm1 => Scalar("stablehlo.exponential_minus_one", 1, FLOATS, expm1),
    :log => Scalar("stablehlo.log", 1, FLOATS, real_log),
    :log1p => Scalar("stablehlo.log_plus_one", 1, FLOATS, real_log1p),
    :tanh => Scalar("stablehlo.tanh", 1, FLOATS, tanh),
    :sigmoid => Scalar("stablehlo.logistic", 1, FLOATS, sigmoid),
    :sin => Scalar("stablehlo.sine", 1, FLOATS, real_sin),
    :cos => Scalar("stablehlo.cosine", 1, FLOATS, real_cos),
    :atan2 => Scalar("stablehlo.atan2", 2, FLOATS, atan),
    :fmod => Scalar("stablehlo.remainder", 2, FLOATS, rem),
    :erf => Scalar("chlo.erf", 1, FLOATS, erf),
    :floor => Scalar("stablehlo.floor", 1, FLOATS, floor),
    :round => Scalar("stablehlo.round_nearest_even", 1, FLOATS, round),
    :quotient => Scalar("stablehlo.divide", 2, INTEGERS, quotient),
    :remainder => Scalar("stablehlo.remainder", 2, INTEGERS, remainder),
    :shift_right => Scalar("stablehlo.shift_right_logical", 2, INTEGERS, shift_right),
    :and => Scalar("stablehlo.and", 2, BITS, &),
    :or => Scalar("stablehlo.or", 2, BITS, |),
    :xor => Scalar("stablehlo.xor", 2, BITS, xor),
    :mix => Scalar("", 2, [Int64], mix),
    :equal => Scalar("EQ", 2, ALL_TYPES, ==),
    :unequal => Scalar("NE", 2, ALL_TYPES, !=),
    :less => Scalar("LT", 2, NUMBERS, <),
    :less_equal => Scalar("LE", 2, NUMBERS, <=),
)

const COMPARISONS = (:equal, :unequal, :less, :less_equal)
const COMMUTATIVE = (:add, :multiply, :and, :or, :xor, :equal, :unequal)

"Each reduction, and the StableHLO operation that it folds."
const REDUCTIONS = Dict(
    :sum => "stablehlo.add",
    :prod => "stablehlo.multiply",
    :maximum => "stablehlo.maximum",
    :minimum => "stablehlo.minimum",
)

"What reducing no elements gives."
function neutral(op::Symbol, ::Type{T})::T where {T}
    return op === :sum ? zero(T) : op === :prod ? one(T) : op === :maximum ? typemin(T) : typemax(T)
end
