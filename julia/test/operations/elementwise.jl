# Generated from `IR.ELEMENTWISE`, so a new operation is tested as soon as it is in the table.

"The most that an operation may differ from the exact result, in units of the last place."
const ULP_BOUNDS = Dict(
    op => 3
    for op in (:exp, :expm1, :log, :log1p, :tanh, :sigmoid, :sin, :cos, :atan2, :erf)
)

# Float64's power is compared with C's, and neither of the two is always correctly rounded.
ulp_bound(op, T) = op === :power && T === Float64 ? 1 : get(ULP_BOUNDS, op, 0)

samples(_, ::Type{Bool}) = [false, true]

function samples(rng, T::Type{<:Signed})
    special = T[0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 63, 64, 65, typemin(T), typemax(T)]
    return [special; rand(rng, T, 20); rand(rng, T, 20) .>> (4sizeof(T) - 18) .>> 4]
end

function samples(rng, T::Type{<:AbstractFloat})
    edges = T[
        0,
        0.5,
        0.6,
        1,
        1.5,
        2,
        2.5,
        3,
        4,
        10,
        20,
        87,
        88.7,
        89,
        104,
        709,
        711,
        1.0e6,
        1.0e7,
        π,
        π / 2,
    ]
    special = T[edges; floatmin(T); floatmax(T); eps(T); 1 - eps(T); 2^23 + 1; Inf; NaN]
    return [special; -special; randn(rng, T, 20)]
end

function arguments(rng, T, arity)
    values = samples(rng, T)
    arity == 2 &&
        return Any[repeat(values; inner = length(values)), repeat(values; outer = length(values))]
    T <: AbstractFloat || return Any[values]
    sweep = randn(rng, 20_000EFFORT) .*
        exp10.(rand(rng, [-30, -6, -2, -1, 0, 0, 0, 1, 1, 2, 5, 30], 20_000EFFORT))
    return Any[T[values; sweep]]
end

"The engine flushes subnormal results, so one unit is never less than the smallest normal number."
function ulps(actual::T, exact::Float64) where {T <: AbstractFloat}
    rounded = T(exact)
    actual == exact == 0 && return signbit(actual) == signbit(exact) ? 0.0 : Inf
    (actual == rounded || isnan(actual) && isnan(rounded)) && return 0.0
    abs(rounded) < floatmin(T) && actual == 0 && return 0.0
    isfinite(actual) && isfinite(rounded) || return Inf
    return abs(actual - exact) / (abs(rounded) < floatmin(T) / eps(T) ? floatmin(T) : eps(rounded))
end

@testset "$op on $T" for op in sort!(collect(keys(IR.ELEMENTWISE))), T in IR.ELEMENTWISE[op].types
    operation = IR.ELEMENTWISE[op]
    args = arguments(Xoshiro(1), T, operation.arity)
    rounds = T <: AbstractFloat && !(op in IR.COMPARISONS)
    expected = map(operation.reference, (rounds ? map(Vector{Float64}, args) : args)...)
    for width in WIDTHS
        actual = compiled(xs -> applied(op, xs), args; width)
        if rounds
            # Results that are correctly rounded count as no error.
            worst, at = findmax(map(ulps, actual, expected))
            @testset let inputs = [arg[at] for arg in args], width = width
                @test worst <= ulp_bound(op, T)
            end
        else
            @test same_values(actual, expected)
        end
    end
end

@testset "$(pair.inner) and $(pair.outer) in one loop give the bits of two" for pair in Engine.PAIRS
    forms = (; add = +, subtract = -, multiply = *, less = <, less_equal = <=)
    inner, rng = forms[pair.inner], Xoshiro(2)
    function outer(first, c)
        pair.outer === :select && return ifelse.(first, c, 7.0f0)
        return forms[pair.outer].((pair.position == 1 ? (first, c) : (c, first))...)
    end
    once(a, b, c) = outer(inner.(a, b), c)
    on_a_number(a, _, c) = outer(inner.(0.5f0, a), c)
    function read_again(a, b, c)
        first = inner.(a, b)
        return outer(first, c) ./ first
    end
    args = [rand(rng, Float32[0, 0.5, Inf, NaN, randn(rng, 6)...], 531) for _ in 1:3]
    for width in WIDTHS
        test_like_julia(pairs((; once, on_a_number, read_again)), args...; agree = same_bits, width)
    end
end

@testset "powers, angles and remainders of $T are right all over their range" for T in FLOATS
    rng, n = Xoshiro(3), 2000EFFORT
    reach = log(floatmax(T)) - 20
    spread(scales) = T.(exp.(rand(rng, scales, n) .* (2 .* rand(rng, n) .- 1)))
    worst(op, f, x, y) = maximum(zip(compiled(xs -> applied(op, xs), Any[x, y]), x, y)) do (z, a, b)
        exact = f(big(a), big(b))
        return z == T(exact) ? 0.0 : Float64(abs(z - exact) / eps(T(exact)))
    end
    bases = spread([0.01, 0.4, 3, reach])
    @test worst(:power, ^, bases, T.(log.(spread([1, reach])) ./ log.(bases))) < 1
    x, y = (spread([1, 1, 12]) .* rand(rng, T[-1, 1], n) for _ in 1:2)
    @test worst(:atan2, atan, x, y) <= 3
    @test worst(:fmod, rem, [x[1:100] .* 0; y[101:end] .* rand(rng, 1:99, n - 100)], y) == 0
    @test worst(:fmod, rem, x, y) == 0
    whole = [(b, e) for b in -30:30 for e in 0:53 if abs(big(b)^e) <= maxintfloat(T)]
    powers = compiled(xs -> applied(:power, xs), Any[T.(first.(whole)), T.(last.(whole))])
    @test powers == [b^e for (b, e) in whole]
end

@testset "integer division never throws" begin
    x, y = [7, -7, 7, typemin(Int)], [2, 2, 0, -1]
    @test compiled((x, y) -> (div.(x, y), rem.(x, y)), x, y) ==
        ([3, -3, -1, typemin(Int)], [1, -1, 7, 0])
end

@testset "arguments outside a function's domain give NaN" begin
    f(x) = [sqrt(x), log(x), log1p(x), x^oftype(x, 0.5), sin(x / 0), cos(x / 0)]
    @test all(isnan, compiled(f, -2.0f0))
    @test all(isnan, compiled(f, -2.0))
end

@testset "$S converts to $T" for S in IR.ALL_TYPES, T in IR.NUMBERS
    x = S === Bool ? rand(Xoshiro(1), Bool, 37) : S[S <: Integer ? 12345i : i / 4 for i in -18:18]
    f(x) = T <: Integer && S <: AbstractFloat ? trunc.(T, x) : T.(x)
    @test all(width -> same_values(compiled(f, x; width), f(x)), WIDTHS)
end

@testset "no length writes past its array" for T in IR.ALL_TYPES, width in WIDTHS
    for n in (1, 2, 3, 5, 15, 17, 63, 65, 511, 513)
        memory, mask = zeros(T, n + 32), isodd.(1:n)
        state = view(memory, 17:(16 + n))
        loop = compile_loop(
            (x, _, mask) -> (ifelse.(mask, one(T), x), nothing),
            state;
            hyper = mask,
            width,
        )
        run!(loop, state; hyper = mask)
        @test findall(!iszero, memory) == 17:2:(16 + n)
    end
end

@testset "functions of $T agree with Base" for T in FLOATS
    x = T[-30, -2.5, -1, -0.3, -1.0e-5, 0, 1.0e-5, 0.5, 1, 1.5, 30, Inf, -Inf, NaN]
    agree(a, e) = all(
        i -> isequal(a[i], e[i]) || isapprox(a[i], e[i]; rtol = 8eps(T)),
        eachindex(e),
    )
    each(f, xs...) = [f(values...) for values in zip(xs...)]
    @testset "$f" for f in (
            abs,
            abs2,
            sign,
            inv,
            ceil,
            trunc,
            sinh,
            cosh,
            isnan,
            isinf,
            isfinite,
            iszero,
            x -> x^3,
            x -> x^-2,
            x -> x^0,
            x -> clamp(x, -1, 1),
            x -> (x > 0) * x,
            x -> 2^x,
            x -> log2(abs(x)),
            x -> log10(abs(x)),
            x -> tan(clamp(x, -1, 1)),
            x -> atanh(clamp(x, -1, 1)),
        )
        actual = compiled(x -> f.(x), x)
        @test eltype(actual) == typeof(f(x[1]))
        @test agree(actual, each(f, x))
    end
    a, b = repeat(x; inner = length(x)), repeat(x; outer = length(x))
    @testset "$f" for f in (max, min, >, >=, !=)
        @test agree(compiled((a, b) -> f.(a, b), a, b), each(f, a, b))
    end
end

test_like_julia(
    [
        "mod" => (i, b) -> (mod.(i, 3), mod.(i, -3), mod1.(i, 3)),
        "floored division" => (i, b) -> (fld.(i, 3), fld.(i, -3), cld.(i, 3), cld.(i, -3), i .÷ 3),
        "parity" => (i, b) -> (iseven.(i), isodd.(i)),
        "division gives floats" => (i, b) -> i ./ 2,
        "powers" => (i, b) -> (i.^3, 2.0.^i),
        "Bools count as integers" => (i, b) -> (b .+ b, .-b, b .* i, b .< true),
        "logic" => (i, b) -> (.!b, b .& (i .> 0), b .| (i .> 0), xor.(b, true)),
        "types promote" => (i, b) -> (i .+ 1, i .+ Int32(1), i .* 0.5f0, i .+ 0.5, b .* 2.0f0),
    ],
    Int32[-7, -3, -1, 0, 1, 3, 8],
    [true, false, true, true, false, false, true],
)
