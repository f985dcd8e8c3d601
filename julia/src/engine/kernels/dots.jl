# Matrix products with few rows or few columns, where register tiles would be mostly empty. Each
# result is a dot product along the summed axis `k`, and several are computed at once to share
# loads.

"The sums of the lanes of four vectors. All four are added up in the same order."
@generated function four_sums(xs::NTuple{4, Vec{W, T}}) where {W, T}
    W == 2 && return :(Vec(($((:(VecElement(fold(+, xs[$j]))) for j in 1:4)...),)))
    # Pairs are added within each group of four lanes, where shuffles are cheapest.
    evens = Tuple(4(i ÷ 4) + (0, 2, W, W + 2)[i % 4 + 1] for i in 0:(W - 1))
    pairs(x, y) = :(shuffle($x, $y, Val($evens)) + shuffle($x, $y, Val($(evens .+ 1))))
    code = Any[:((x, y) = ($(pairs(:(xs[1]), :(xs[2]))), $(pairs(:(xs[3]), :(xs[4])))))]
    push!(code, :(x = $(pairs(:x, :y))))
    for half in filter(<(W), [8, 4])
        low = Tuple(0:(half - 1))
        push!(code, :(x = shuffle(x, x, Val($low)) + shuffle(x, x, Val($(low .+ half)))))
    end
    return Expr(:block, Expr(:meta, :inline), code...)
end

"For each of the vectors at `few`, its dot products with the four at `four`."
@generated function dots(
    ::Val{W},
    few::NTuple{R, Ptr{T}},
    four::NTuple{4, Ptr{T}},
    n::Int,
    coming::NTuple{4, Ptr{T}},
) where {W, R, T}
    V, sum = Vec{W, T}, [Symbol(:sum_, r, :_, j) for r in 1:R, j in 1:4]
    function terms(lanes)
        code = Any[:($(Symbol(:x_, r)) = load($V, ahead(few[$r], i), $lanes)) for r in 1:R]
        for j in 1:4
            push!(code, :(y = load($V, ahead(four[$j], i), $lanes)))
            append!(
                code,
                (:($(sum[r, j]) = muladd($(Symbol(:x_, r)), y, $(sum[r, j]))) for r in 1:R)
            )
        end
        return Expr(:block, code...)
    end
    return quote
        $(Expr(:meta, :inline))
        $((:($name = zero($V)) for name in sum)...)
        i = 0
        @rolled while i + W <= n
            $(terms(AllLanes()))
            $((:(prefetch(Ptr{UInt8}(ahead(coming[$j], i)), Val(2))) for j in 1:(R < 4 ? 2 : 4))...)
            i = opaque(i + W)
        end
        i < n && $(terms(:(n - i)))
        return ($((:(four_sums(($(sum[r, :]...),))) for r in 1:R)...),)
    end
end

"One side of a product: where its vectors are, and how a step along it moves in the other arrays."
struct Side{T}
    first::Ptr{T}
    step::Int
    c::Int
    start::Int
    gate::Int
    from::Int
    to::Int
end

"Where a product's results go, and what they are finished with. A null pointer means nothing."
struct Finish{T}
    c::Ptr{T}
    start::Ptr{T}
    gate::Ptr{T}
    relu::Bool
end

"Finish and store `count` results, from `j` on along the `long` side, at `i` along the `short`."
@inline function store_dots(
    sums::Vec{4, T},
    out::Finish{T},
    short::Side{T},
    i::Int,
    long::Side{T},
    j::Int,
    count::Int,
) where {T}
    @inline function fetch(p::Ptr{T}, short_step::Int, long_step::Int)
        p = ahead(p, i * short_step + j * long_step)
        long_step == 0 && return Vec{4, T}(unsafe_load(p))
        lane(r) = VecElement(unsafe_load(ahead(p, (min(r, count) - 1) * long_step)))
        return Vec((lane(1), lane(2), lane(3), lane(4)))
    end
    out.start == C_NULL || (sums += fetch(out.start, short.start, long.start))
    out.relu && (sums = relu(sums))
    out.gate == C_NULL || (sums = gate(fetch(out.gate, short.gate, long.gate), sums))
    c = ahead(out.c, i * short.c + j * long.c)
    long.c == 1 && count == 4 && return store(c, sums)
    unsafe_store!(c, sums[1])
    count > 1 && unsafe_store!(ahead(c, long.c), sums[2])
    count > 2 && unsafe_store!(ahead(c, 2long.c), sums[3])
    count > 3 && unsafe_store!(ahead(c, 3long.c), sums[4])
    return nothing
end

@inline function dot_tile(
    width::Val,
    rows::Val,
    out::Finish,
    short::Side,
    i::Int,
    long::Side,
    j::Int,
    four::NTuple{4},
    coming::NTuple{4},
    k::Int,
)
    few = ntuple(@inline(r -> ahead(short.first, (i + r - 1) * short.step)), rows)
    sums, count = dots(width, few, four, k, coming), min(4, long.to - j)
    ntuple(@inline(r -> store_dots(sums[r], out, short, i + r - 1, long, j, count)), rows)
    return nothing
end

"The most vectors of the short side that a tile takes."
most_dot_rows(register_bytes::Int)::Int = register_count(register_bytes) > 16 ? 5 : 3

@generated function dot_tiles(
    width::Val{W},
    out::Finish{T},
    short::Side{T},
    long::Side{T},
    k::Int,
) where {W, T}
    most = most_dot_rows(W * sizeof(T))
    cases = map(1:most) do R
        return :(rows == $R && dot_tile(width, Val($R), out, short, i, long, j, four, coming, k))
    end
    return quote
        $(Expr(:meta, :noinline))
        count = cld(short.to - short.from, $most)
        least, taller = divrem(short.to - short.from, count)
        # The next four vectors may be far out in memory. Tiles take turns to ask for them.
        share = count == 1 ? 4 : count < 4 ? 2 : 1
        for j in long.from:4:(long.to - 1)
            # At the end of the long side, its last vector is repeated.
            four = ahead.(long.first, (min.(j .+ (1, 2, 3, 4), long.to) .- 1) .* long.step)
            i = short.from
            for turn in 0:(count - 1)
                asked = (turn * share .+ (0, 1, 2, 3) .& (share - 1)) .& 3
                coming, rows = ahead.(four[4], (1 .+ asked) .* long.step), least + (turn < taller)
                $(cases...)
                i += rows
            end
        end
        return nothing
    end
end

function multiply(kernel::DotProduct{T, W}, frame::Frame, region::Region, ::Bool) where {T, W}
    f, (; slice, from, to) = kernel.factors, region
    at(x) = element(T, frame, x, 0, slice)
    out = Finish{T}(at(f.c), at(f.start), at(f.gate), f.relu)
    rows = Side{T}(at(f.a), f.a.rows, 1, 1, 1, region.top, region.bottom)
    strides = (f.b.columns, f.c.columns, column_stride(f.start), column_stride(f.gate))
    columns = Side{T}(at(f.b), strides..., from, to)
    short, long = f.m >= f.n ? (columns, rows) : (rows, columns)
    return dot_tiles(Val(W), out, short, long, f.k)
end
