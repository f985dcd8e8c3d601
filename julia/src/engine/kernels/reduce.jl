# Sums, products and extremes along one run of axes.

"""
Reduce the middle axis of a dense `(inner, count, outer)` array with `F`. If `Paired`, it sums the
products of two such arrays. Its units run along `outer`.
"""
struct Reduce{T, W, F, Paired} <: Kernel
    f::F
    neutral::T
    result::Address
    x::Address
    y::Address
    inner::Int
    count::Int
end

# Both keep NaN.
@inline larger(a::V, b::V) where {V <: Vec} = select((b < a) | differs(a, a), a, b)
@inline smaller(a::V, b::V) where {V <: Vec} = select((a < b) | differs(a, a), a, b)

const REDUCERS = Dict{Symbol, Function}(
    :sum => +,
    :dot => +,
    :prod => *,
    :maximum => larger,
    :minimum => smaller,
)

"Terms are summed in runs of this many, and then the runs, which keeps rounding error small."
const RUN = 256

@inline function absorb(
    kernel::Reduce{T, W, F, Paired},
    total::Vec,
    x::Ptr,
    y::Ptr,
    i::Int,
    lanes,
) where {T, W, F, Paired}
    value = load(Vec{W, T}, ahead(x, i), lanes)
    Paired && return muladd(value, load(Vec{W, T}, ahead(y, i), lanes), total)
    lanes isa Int && (value = select(first_lanes(Val(W), lanes), value, Vec{W, T}(kernel.neutral)))
    return kernel.f(total, value)
end

"`N` neighbouring vectors, each reduced over `count` terms that lie `step` elements apart."
@inline function reduce_vectors(
    kernel::Reduce{T, W},
    ::Val{N},
    x::Ptr,
    y::Ptr,
    step::Int,
    count::Int,
    lanes,
) where {T, W, N}
    blank = ntuple(_ -> Vec{W, T}(kernel.neutral), Val(N))
    @inline term(run, i) = ntuple(
        @inline(j -> absorb(kernel, run[j], x, y, i + (j - 1) * W, lanes)),
        Val(N),
    )
    totals, k = blank, 0
    while k < count
        run, stop = blank, min(k + RUN, count)
        @rolled while k < stop
            run, k = term(run, k * step), k + 1
        end
        totals = map(kernel.f, totals, run)
    end
    return totals
end

@inline function reduce_contiguous(kernel::Reduce{T, W}, x::Ptr{T}, y::Ptr{T})::T where {T, W}
    f, n = kernel.f, kernel.count
    total, i = Vec{W, T}(kernel.neutral), n - n % 4W
    if i > 0
        parts = reduce_vectors(kernel, Val(4), x, y, 4W, n ÷ 4W, AllLanes())
        total = f(f(parts[1], parts[2]), f(parts[3], parts[4]))
    end
    @rolled while i + W <= n
        total, i = absorb(kernel, total, x, y, i, AllLanes()), i + W
    end
    return fold(f, i < n ? absorb(kernel, total, x, y, i, n - i) : total)
end

@inline function reduce_columns(
    kernel::Reduce{T, W},
    out::Ptr{T},
    x::Ptr{T},
    y::Ptr{T},
) where {T, W}
    (; inner, count) = kernel
    for i in 0:(4W):(inner - 4W)
        totals = reduce_vectors(kernel, Val(4), ahead(x, i), ahead(y, i), inner, count, AllLanes())
        ntuple(@inline(j -> store(ahead(out, i + (j - 1) * W), totals[j])), Val(4))
    end
    for i in (inner - inner % 4W):W:(inner - 1)
        lanes = min(W, inner - i)
        store(
            ahead(out, i),
            reduce_vectors(kernel, Val(1), ahead(x, i), ahead(y, i), inner, count, lanes)[1],
            lanes,
        )
    end
    return nothing
end

function execute(kernel::Reduce{T}, frame::Frame, from::Int, to::Int) where {T}
    out, x, y = locate(T, frame, kernel.result),
        locate(T, frame, kernel.x),
        locate(T, frame, kernel.y)
    for slice in from:(to - 1)
        i = slice * kernel.inner * kernel.count
        if kernel.inner == 1
            unsafe_store!(ahead(out, slice), reduce_contiguous(kernel, ahead(x, i), ahead(y, i)))
        else
            reduce_columns(kernel, ahead(out, slice * kernel.inner), ahead(x, i), ahead(y, i))
        end
    end
    return nothing
end

"Reduce one dense view, or with `:dot` the product of two, to `result`."
function reduce_instruction(
    op::Symbol,
    result::View,
    sources::Vector{View},
    width::Int,
)::Instruction
    x, type, f = sources[1], result.type, REDUCERS[op]
    axis = findfirst(axis -> size(result, axis) != x.dims[axis], eachindex(x.dims))::Int
    inner, count, lanes = prod(x.dims[1:(axis - 1)]),
        length(x) ÷ length(result),
        lanes_of(type, width)
    outer, neutral = length(result) ÷ inner, IR.neutral(op === :dot ? :sum : op, type)
    kernel = Reduce{type, lanes, typeof(f), op === :dot}(
        f,
        neutral,
        result.address,
        x.address,
        sources[end].address,
        inner,
        count,
    )
    accesses = Access[reading(reshaped(source, [inner * count, outer]), 2) for source in sources]
    push!(accesses, writing(reshaped(result, [inner, outer]), 2))
    vectors = inner == 1 ? cld(count, lanes) : cld(inner, lanes) * count
    return Instruction(
        kernel,
        accesses,
        outer,
        max(outer * (2.5 + 0.3vectors * length(sources)), memory_cost(accesses[end - 1:end])),
    )
end
