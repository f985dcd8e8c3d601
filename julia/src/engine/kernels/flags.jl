# Which terms of a product's right matrix are not zero. A column's terms come in chunks, and each
# chunk has one word with a bit for each of its terms.

const CHUNK = 64

"A bit for each lane that is not zero."
@inline nonzero_bits(x::V) where {V <: Vec} = lane_bits(differs(x, zero(V)))

@generated function chunk_flags(::Val{W}, x::Ptr{T}) where {W, T}
    starts = 0:W:(CHUNK - 1)
    words = (:(nonzero_bits(load(Vec{W, T}, ahead(x, $i))) << $i) for i in starts)
    return Expr(:block, Expr(:meta, :inline), foldl((x, y) -> :($x | $y), words))
end

"""
Terms of `b` with their flags. The flags of chunk `i` and column `j`, from 0, are at `i * pitch +
j`.
"""
struct Flagged{T}
    flags::Ptr{UInt64}
    pitch::Int
    first::Ptr{T}
    "The strides to the next term, column and chunk, and what is added besides every `W` columns."
    term::Int
    column::Int
    chunk::Int
    group::Int
end

"The terms from chunk `index` on."
function chunk_of(b::Flagged{T}, index::Int)::Flagged{T} where {T}
    flags, first = ahead(b.flags, index * b.pitch), ahead(b.first, index * b.chunk)
    return Flagged{T}(flags, b.pitch, first, b.term, b.column, b.chunk, b.group)
end

"Flag contiguous columns. Each must have `W` terms, counting those before the ones to be flagged."
@noinline function flag_columns(::Val{W}, to::Flagged{T}, depth::Int, columns::Int) where {W, T}
    @rolled for j in 0:(columns - 1)
        x, out, k = ahead(to.first, j * to.column), ahead(to.flags, j), 0
        @rolled while k + CHUNK <= depth
            unsafe_store!(out, chunk_flags(Val(W), ahead(x, k)))
            out, k = ahead(out, to.pitch), k + CHUNK
        end
        k == depth && continue
        word, i = UInt64(0), k
        @rolled while i < depth
            # The last vector overlaps the terms before it.
            at = min(i, depth - W)
            bits = nonzero_bits(load(Vec{W, T}, ahead(x, at))) >> ((i - at) & 63)
            word, i = word | bits << ((i - k) & 63), i + W
        end
        unsafe_store!(out, word)
    end
    return nothing
end

"Copy up to 32 vectors that lie `step` apart, and return each lane's flags."
@inline function copy_flagged(
    ::Val{W},
    target::Ptr{T},
    source::Ptr{T},
    step::Int,
    count::Int,
    lanes,
) where {W, T}
    V, I = Vec{W, T}, Vec{W, signed(Base.uinttype(T))}
    word, bit = zero(I), I(1)
    @rolled for i in 0:(count - 1)
        x = load(V, ahead(source, i * step), lanes)
        store(ahead(target, i * W), x)
        word, bit = word | select(x == zero(V), zero(I), bit), bit + bit
    end
    return T === Float32 ? cast(Int64, word) & Int(typemax(UInt32)) : word
end

"""
Flag the contiguous rows of `b`, and copy them in groups of `W` columns. Where they are, all the
terms of a column could fall into one set of the cache.
"""
@noinline function flag_rows(
    width::Val{W},
    to::Flagged{T},
    b::Ptr{T},
    step::Int,
    depth::Int,
    columns::Int,
) where {W, T}
    for k in 0:32:(depth - 1), j in 0:W:(columns - 1)
        (index, within), count = divrem(k, CHUNK), min(32, depth - k)
        target = ahead(to.first, index * to.chunk + j * CHUNK + within * W)
        source = ahead(b, k * step + j)
        words = j + W <= columns ?
            copy_flagged(width, target, source, step, count, AllLanes()) :
            copy_flagged(width, target, source, step, count, columns - j)
        out = Ptr{Int64}(ahead(to.flags, index * to.pitch + j))
        store(out, within == 0 ? words : load(Vec{W, Int64}, out) | (words << 32))
    end
    return nothing
end

"The memory that `flagged` works in."
function flagged_bytes(::Type{T}, b::Strided, depth::Int, columns::Int)::Int where {T}
    words = round_up(columns, 16) * cld(depth, CHUNK)
    return words * (sizeof(UInt64) + (b.rows == 1 ? 0 : CHUNK * sizeof(T)))
end

"Flag `depth × columns` terms from `first` on, unless `memory` is known to be `ready` with them."
@inline function flagged(
    width::Val{W},
    memory::Ptr{UInt8},
    first::Ptr{T},
    b::Strided,
    depth::Int,
    columns::Int,
    ready::Bool,
)::Flagged{T} where {W, T}
    flags, pitch = Ptr{UInt64}(memory), round_up(columns, 16)
    if b.rows == 1
        terms = Flagged{T}(flags, pitch, first, 1, b.columns, CHUNK, 0)
        ready || flag_columns(width, terms, depth, columns)
    else
        copy = Ptr{T}(ahead(flags, pitch * cld(depth, CHUNK)))
        terms = Flagged{T}(flags, pitch, copy, W, 1, pitch * CHUNK, W * (CHUNK - 1))
        ready || flag_rows(width, terms, first, b.rows, depth, columns)
    end
    return terms
end
