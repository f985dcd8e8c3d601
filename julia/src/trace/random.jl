"""
    CounterRNG(seed)

A generator whose numbers depend only on the seed, on how many draws came before, and on the
element's position. So they are the same at any thread count, however steps are split into calls.
Pass one to a compiled function or keep it in a loop's state, and it advances in place.

It supports `rand(rng, T, dims...)`, `randn(rng, T, dims...)` and [`rand_index`](@ref).

    noise = randn(CounterRNG(0), Float32, 3, 2)
"""
mutable struct CounterRNG <: AbstractRNG
    # The seed and the number of draws so far: a vector of two `Int64`s, which may be traced.
    const words::Any
    "Draws recorded in this trace, and not yet counted in `words`."
    pending::Int
end

CounterRNG(seed::Integer) = CounterRNG(Int64[seed % Int64, 0], 0)

function note_draw(words::Vector{Int64})::Nothing
    counts = get(task_local_storage(), :hotloop_draws, nothing)
    counts === nothing || get!(counts, words, words[2])
    return nothing
end

"Call `f`. If it throws, or if `always`, put back the ordinary `CounterRNG`s that it drew from."
function undoing_draws(@nospecialize(f); always::Bool = false)
    counts, undoes = IdDict{Vector{Int64}, Int64}(), true
    try
        result = task_local_storage(f, :hotloop_draws, counts)
        undoes = always
        return result
    finally
        undoes && foreach(((words, count),) -> words[2] = count, counts)
    end
end

"64 random bits for each element."
function random_bits(rng::CounterRNG, dims::Dims)
    words = rng.words
    if words isa Traced && :loop in current_trace().scopes
        throw(HotLoopError(
            "A loop's body would draw once for all iterations. Draw an array first.",
        ))
    elseif words isa Traced && :broadcast in current_trace().scopes
        throw(NeedsElements())
    end
    words isa Traced || note_draw(words)
    key = IR.mix(IR.mix(words[1], 0), words[2] + rng.pending)
    words isa Traced ? (rng.pending += 1) : (words[2] += 1)
    bits = IR.mix.(key, positions(key, prod(dims)) .- 1)
    return isempty(dims) ? bits[1] : reshape(bits, dims)
end

"A number in [0, 1), from the highest bits."
uniform(::Type{Float32}, bits) = Float32(Int32(bits >>> 40)) * Float32(2.0^-24)
uniform(::Type{Float64}, bits) = Float64(bits >>> 11) * 2.0^-53

"The Box–Muller transform, with the radius from the high half of `bits` and the angle from the low."
function normal(::Type{T}, bits) where {T}
    radius = sqrt(-2 * log((T(Int32(bits >>> 33)) + T(0.5)) * T(2.0^-31)))
    return radius * cos(T(Int32(bits & 0x7fffffff)) * T(2π * 2.0^-31))
end

for T in (Float32, Float64), type in (T, TracedFloat{T})
    @eval begin
        Random.rand(rng::CounterRNG, ::Type{$type}, dims::Dims) = uniform.(
            $T,
            random_bits(rng, dims),
        )
        Random.randn(rng::CounterRNG, ::Type{$type}, dims::Dims) = normal.(
            $T,
            random_bits(rng, dims),
        )
        Random.rand(rng::CounterRNG, ::Type{$type}) = rand(rng, $T, ())
        Random.randn(rng::CounterRNG, ::Type{$type}) = randn(rng, $T, ())
        Random.randn(rng::CounterRNG, ::Type{$type}, n::Integer, dims::Integer...) = randn(
            rng,
            $T,
            Dims((n, dims...)),
        )
    end
end
Random.rand(rng::CounterRNG) = rand(rng, Float64)
Random.randn(rng::CounterRNG) = randn(rng, Float64)
Random.randn(rng::CounterRNG, dims::Dims) = randn(rng, Float64, dims)
Random.randn(rng::CounterRNG, n::Integer, dims::Integer...) = randn(rng, Float64, n, dims...)

"""
    rand_index(rng, count, dims...)

An array of size `dims` of uniform integers in `1:count`, drawn from `rng`. `count` may be traced.

    rand_index(CounterRNG(0), 6, 10)  # ten rolls of a die
"""
function rand_index(rng::AbstractRNG, count::Real, dims::Integer...)
    return trunc.(Int64, rand(rng, Float64, Dims(dims)) .* count) .+ 1
end
