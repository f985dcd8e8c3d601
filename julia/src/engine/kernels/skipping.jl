# Products that skip the zeros of `b`. After a ReLU, and in its gradient, about half are zeros.
#
# Some rows of a column of the result are held in registers, and each term that is not zero adds a
# column of `a` to them. That takes a load for every multiply-add, so a block of `a` must stay in
# the first-level cache.
#
# With AVX-512, two neighbouring columns are held, and the terms that both have come first and share
# their loads. That order rounds differently from tiles. So such a product skips in all of its
# regions or in none, and no region parts a pair.

"How many `columns` are held at once, and the `most` vectors of each."
function holding(register_bytes::Int)
    return register_bytes == 64 ? (; columns = 2, most = 8) : (; columns = 1, most = 12)
end
holding(::TiledProduct{T, W}) where {T, W} = holding(W * sizeof(T))

"The fewest vectors down a strip for which skipping pays, where loads are what it waits for."
const TALL_STRIP = 7

"The usual vectors down a strip. A taller one does more for each term found, but needs more cache."
function strip_vectors(register_bytes::Int)::Int
    (; columns, most) = holding(register_bytes)
    return columns == 1 || 3BLOCK_BYTES <= 2processor().first_cache_bytes ? most : most ÷ 2
end

strip_count(vectors::Int, usual::Int, most::Int)::Int = max(vectors ÷ usual, cld(vectors, most))

function is_tall_enough(vectors::Int, register_bytes::Int)::Bool
    (; columns, most) = holding(register_bytes)
    columns == 1 && return vectors >= TALL_STRIP
    lowest = vectors ÷ strip_count(vectors, strip_vectors(register_bytes), most)
    return lowest >= (processor().loads_keep_pace ? 4 : TALL_STRIP)
end

"The most terms, and the most columns, of `b` that are flagged at once."
const MOST_FLAGGED = 512

"How many vectors of `b` are looked at, where its zeros are `SAMPLED`."
const SAMPLES = 16

"The room for a packed block of `a`."
const BLOCK_BYTES = 8CACHE_LINE * CHUNK

"Whether a product has the shape and the layout for skipping."
function may_skip(f::Factors, type::DataType, lanes::Int)::Bool
    (; m, n, k, b) = f
    tall = is_tall_enough(cld(m, lanes), lanes * sizeof(type))
    return tall && k >= 16 && n >= lanes && (b.rows == 1 || b.columns == 1)
end

function skipping_scratch(kernel::TiledProduct{T})::Int where {T}
    (; n, k, b) = kernel.factors
    flags = flagged_bytes(T, b, min(k, MOST_FLAGGED), min(n, MOST_FLAGGED))
    return kernel.zeros === FEW ? 0 : BLOCK_BYTES + flags
end

"Whether to skip at this step. The answer is the same for all regions that are tall enough."
function skips(kernel::TiledProduct{T, W}, frame::Frame, r::Region)::Bool where {T, W}
    holding(kernel).columns == 1 && cld(r.bottom - r.top, W) < TALL_STRIP && return false
    kernel.zeros === SAMPLED || return kernel.zeros === MANY
    (; n, k, b) = kernel.factors
    terms, last = b.rows == 1 ? (k - W, n - 1) : (k - 1, n - W)
    corner, found = element(T, frame, b, 0, r.slice), 0
    @rolled for i in 0:(SAMPLES - 1)
        row, column = terms * (7i % SAMPLES) ÷ (SAMPLES - 1), last * i ÷ (SAMPLES - 1)
        sample = load(Vec{W, T}, ahead(corner, row * b.rows + column * b.columns))
        found += count_ones(nonzero_bits(sample))
    end
    return found < 0.6SAMPLES * W
end

"Whether `count` vectors are finite."
@inline function all_finite(::Val{W}, a::Ptr{T}, count::Int)::Bool where {W, T}
    S = signed(Base.uinttype(T))
    @inline function spoilt(i::Int)
        x = load(Vec{W, T}, ahead(a, i * W))
        return bits_as(S, x - x)
    end
    found, i = zero(Vec{W, S}), 0
    @rolled while i + 4 <= count
        found |= (spoilt(i) | spoilt(i + 1)) | (spoilt(i + 2) | spoilt(i + 3))
        i += 4
    end
    @rolled while i < count
        found, i = found | spoilt(i), i + 1
    end
    return fold(|, found) == 0
end

"A packed block of `a`, and the chunk of `b` that it is multiplied by. Null means there is none."
struct Block{T}
    a::Ptr{T}
    b::Flagged{T}
    "The flags to invert."
    flipped::UInt64
    c::Ptr{T}
    c_column::Int
    start::Ptr{T}
    start_column::Int
    gate::Ptr{T}
    gate_column::Int
    relu::Bool
    rows::Int
    columns::Int
    "The next block of `a`, in `lines` runs of four cache lines."
    coming::Coming
end

@generated function add_block(::Val{W}, ::Val{M}, p::Block{T}) where {W, M, T}
    V, N, lanes = Vec{W, T}, holding(W * sizeof(T)).columns, M == 1 ? :(p.rows) : AllLanes()
    sum(i, side) = Symbol(:sum_, i, :_, side)
    every(f) = Expr(:block, (f(sum(i, side), i, side) for side in 1:N for i in 1:M)...)
    column(name::Symbol, j) = :(ahead(p.$name, $j * p.$(Symbol(name, :_column))))
    terms(j) = :(ahead(p.b.first, $j * p.b.column + ($j >>> $(trailing_zeros(W))) * p.b.group))
    # A column's last vector overlaps the one before, so only a lone vector needs a mask.
    function at(name::Symbol, i::Int, side::Int)
        return :(
            ahead($(column(name, :(held[$side]))), $(1 < i == M ? :(p.rows - W) : (i - 1) * W))
        )
    end
    function prefetching(place, count::Int)
        lines = Iterators.product(0:CACHE_LINE:(count * sizeof(T) - 1), 2:(N + 1))
        asks = (:(prefetch(Ptr{UInt8}($(place(:(j + $d)))) + $i)) for (i, d) in lines)
        return Expr(:block, asks...)
    end
    function term(word::Symbol, sides::Int...)
        factor(side) = Symbol(:factor_, side)
        code = Any[:(k = trailing_zeros($word)), :(a = opaque(ahead(p.a, k * $(M * W))))]
        append!(code, (:($(factor(s)) = $V(unsafe_load(b[$s] + k * b_term))) for s in sides))
        for i in 1:M
            push!(code, :(x = load($V, ahead(a, $((i - 1) * W)))))
            append!(code, (:($(sum(i, s)) = muladd(x, $(factor(s)), $(sum(i, s)))) for s in sides))
        end
        return Expr(:block, code..., :($word &= $word - 1))
    end
    function all_terms(word::Symbol, sides::Int...)
        next = :($word == 0 && break; $(term(word, sides...)))
        return :(
            @rolled while true
                $next
                $(N == 1 ? next : nothing)
            end
        )
    end
    paired = quote
        right = xor(unsafe_load(ahead(p.b.flags, held[2])), p.flipped)
        both = left & right
        left, right = xor(left, both), xor(right, both)
        $(all_terms(:both, 1, 2))
        # One column alone may have too few sums to keep the multiply-add units busy.
        @rolled while (left != 0) & (right != 0)
            $(term(:left, 1))
            $(term(:right, 2))
        end
        $(all_terms(:right, 2))
    end
    return quote
        $(Expr(:meta, :noinline))
        b_term = p.b.term * sizeof(T)
        @rolled for j in 0:$N:(p.columns - 1)
            # A last column that is left over is its own partner.
            held = (j, min(j + 1, p.columns - 1))
            b = ($(terms(:(held[1]))), $(terms(:(held[2]))))
            left = xor(unsafe_load(ahead(p.b.flags, j)), p.flipped)
            # Tests that LLVM could see through would have it copy this loop for each case.
            if opaque(p.start) == C_NULL
                $(every((sum, _, _) -> :($sum = zero($V))))
            else
                $(every((sum, i, side) -> :($sum = load($V, $(at(:start, i, side)), $lanes))))
            end
            $(prefetching(terms, CHUNK))
            if j >>> $(N - 1) < p.coming.lines
                run = p.coming.first + (j >>> $(N - 1)) * p.coming.stride
                $((:(prefetch(run + $(i * CACHE_LINE), Val(2))) for i in 0:3)...)
            end
            opaque(p.gate) == C_NULL || $(prefetching(j -> column(:gate, j), M * W))
            $(N == 2 ? paired : nothing)
            $(all_terms(:left, 1))
            if p.relu
                $(every((sum, _, _) -> :($sum = relu($sum))))
            elseif opaque(p.gate) != C_NULL
                $(every((sum, i, s) -> :($sum = gate(load($V, $(at(:gate, i, s)), $lanes), $sum))))
            end
            $(every((sum, i, side) -> :(store($(at(:c, i, side)), $sum, $lanes))))
        end
        return nothing
    end
end

@generated function add_block(width::Val{W}, vectors::Int, p::Block{T}) where {W, T}
    (; columns, most) = holding(W * sizeof(T))
    heights = (columns == 1 ? most ÷ 2 : 1):most
    cases = (:(vectors == $M && return add_block(width, Val($M), p)) for M in heights)
    return Expr(:block, cases..., :(return nothing))
end

"Add the `depth` terms of `b`, which begin at term `first` of the sum, to a strip of the result."
function add_strip(
    kernel::TiledProduct{T, W},
    frame::Frame,
    r::Region,
    b::Flagged{T},
    first::Int,
    depth::Int,
) where {T, W}
    f = kernel.factors
    rows, a = r.bottom - r.top, element(T, frame, f.a, r.top, r.slice)
    @inline function placed(x::Union{Strided, Nothing})::Tuple{Ptr{T}, Int}
        step = column_stride(x)
        return ahead(element(T, frame, x, r.top, r.slice), r.from * step), step
    end
    c, start, gate, none = placed(f.c), placed(f.start), placed(f.gate), placed(nothing)
    for index in 0:(cld(depth, CHUNK) - 1)
        k, count = first + index * CHUNK, min(CHUNK, depth - index * CHUNK)
        packed = ahead(a, k * f.a.columns)
        if !is_packed(Val(W), packed, f.a, rows)
            pack(Val(W), Ptr{T}(frame.scratch), packed, f.a, rows, count)
            packed = Ptr{T}(frame.scratch)
        end
        next = ahead(a, k + count < f.k ? (k + count) * f.a.columns : rows * f.a.rows)
        stride, runs = f.a.rows == 1 ? (f.a.columns, CHUNK) : (f.a.rows, rows)
        coming = Coming(next, stride * sizeof(T), f.m * f.k > 2rows * CHUNK ? runs : 0)
        # Zero times what is not finite is NaN, so then a second pass takes the zeros.
        passes = all_finite(Val(W), packed, count * cld(rows, W)) ? 1 : 2
        for pass in 1:passes
            finishes = pass == passes && k + count == f.k
            block = Block{T}(
                packed,
                chunk_of(b, index),
                pass == 1 ? 0 : typemax(UInt64) >> (64 - count),
                c...,
                (pass == 1 && k == 0 ? start : c)...,
                (finishes ? gate : none)...,
                finishes && f.relu,
                rows,
                r.to - r.from,
                coming,
            )
            add_block(Val(W), cld(rows, W), block)
        end
    end
    return nothing
end

function multiply_skipping(
    kernel::TiledProduct{T, W},
    frame::Frame,
    r::Region,
    continues::Bool,
) where {T, W}
    f, vectors = kernel.factors, cld(r.bottom - r.top, W)
    strips = strip_count(vectors, kernel.strip, holding(kernel).most)
    memory = frame.scratch + BLOCK_BYTES
    ready = continues && max(r.to - r.from, f.k) <= MOST_FLAGGED
    for from in r.from:MOST_FLAGGED:(r.to - 1), k in 0:MOST_FLAGGED:(f.k - 1)
        to, depth = min(from + MOST_FLAGGED, r.to), min(MOST_FLAGGED, f.k - k)
        corner = ahead(element(T, frame, f.b, k, r.slice), from * f.b.columns)
        b = flagged(Val(W), memory, corner, f.b, depth, to - from, ready)
        for strip in 0:(strips - 1)
            top, bottom = r.top .+ W .* piece_range(0, vectors, strip, strips)
            region = Region(r.slice, top, min(bottom, r.bottom), from, to)
            add_strip(kernel, frame, region, b, k, depth)
        end
    end
    return nothing
end
