# The innermost part of a matrix product: a tile of the result, held in registers. Vectors run down
# the result's columns.

register_count(register_bytes::Int)::Int = Sys.ARCH === :x86_64 && register_bytes < 64 ? 16 : 32

"The vectors down a usual tile. A tile may have one more, so that no vector is left by itself."
tile_vectors(register_bytes::Int)::Int = register_count(register_bytes) ÷ 8

"The columns across a tile that is `vectors` high."
function tile_columns(register_bytes::Int, vectors::Int)::Int
    return min(vectors == 1 ? 8 : 6, (register_count(register_bytes) - 1) ÷ vectors - 1)
end

"The numbers of columns that one tile of two vectors takes at once, so that `a` is read only once."
wide_tiles(register_bytes::Int)::UnitRange{Int} = 7:(register_count(register_bytes) > 16 ? 12 : 0)

"Memory to ask for a little at a time, while tiles are computed."
struct Coming
    first::Ptr{UInt8}
    stride::Int
    "The cache lines for each column of tiles."
    lines::Int
end

"""
Some of a product's rows, as `panels` strips of one height. Strides count elements, and a null
pointer means that there is none.
"""
struct Strips{T}
    a::Ptr{T}
    a_column::Int
    a_panel::Int
    b::Ptr{T}
    b_row::Int
    b_column::Int
    c::Ptr{T}
    c_column::Int
    start::Ptr{T}
    start_column::Int
    gate::Ptr{T}
    gate_column::Int
    relu::Bool
    depth::Int
    panels::Int
    "The rows in each strip."
    rows::Int
    coming::Coming
end

"Compute `count` tiles of `M` vectors by `N` columns in each strip, beginning at `column`."
@generated function tiles(
    ::Val{W},
    ::Val{M},
    ::Val{N},
    p::Strips{T},
    column::Int,
    count::Int,
) where {W, M, N, T}
    V = Vec{W, T}
    sum(i, j) = Symbol(:sum_, i, :_, j)
    a_part(i) = Symbol(:a_, i)
    every(f) = Expr(:block, (f(i, j) for j in 0:(N - 1) for i in 0:(M - 1))...)
    function down_columns(f, name::Symbol)
        step = :(p.$(Symbol(name, :_column)))
        code = Any[:(x = ahead(p.$name, row + column * $step))]
        foreach(j -> push!(code, f(j), :(x = opaque(ahead(x, $step)))), 0:(N - 1))
        return Expr(:block, code...)
    end
    # A column's last vector overlaps the one before, so only a lone vector needs a mask.
    function touching(f, name::Symbol)
        place(i) = :(ahead(x, $(0 < i == M - 1 ? :(p.rows - W) : i * W)))
        all_with(lanes) = down_columns(name) do j
            return Expr(:block, (f(sum(i, j), place(i), lanes) for i in 0:(M - 1))...)
        end
        M > 1 && return all_with(AllLanes())
        return :(p.rows == W ? $(all_with(AllLanes())) : $(all_with(:(p.rows))))
    end
    offsets = 0:(CACHE_LINE ÷ sizeof(T)):(M * W - 1)
    prefetching(name::Symbol) = down_columns(
        _ -> Expr(:block, (:(prefetch(Ptr{UInt8}(ahead(x, $i)))) for i in offsets)...),
        name,
    )
    products = map(0:(N - 1)) do j
        factor = :(factor = $V(unsafe_load(b[$(j ÷ 3 + 1)] + $(j % 3) * b_column)))
        updates = (:($(sum(i, j)) = muladd($(a_part(i)), factor, $(sum(i, j)))) for i in 0:(M - 1))
        return Expr(:block, factor, updates...)
    end
    tile = quote
        if p.start == C_NULL
            $(every((i, j) -> :($(sum(i, j)) = zero($V))))
        else
            $(touching((total, x, lanes) -> :($total = load($V, $x, $lanes)), :start))
        end
        if p.depth >= 96
            $(prefetching(:c))
            p.gate == C_NULL || $(prefetching(:gate))
        end
        # Each pointer into `b` serves three columns, which an x86 address can reach at no cost.
        a = ahead(p.a, panel * p.a_panel)
        b = ($((:(ahead(p.b, (column + $j) * p.b_column)) for j in 0:3:(N - 1))...),)
        @rolled for _ in 1:p.depth
            $((:($(a_part(i)) = load($V, ahead(a, $(i * W)))) for i in 0:(M - 1))...)
            $(products...)
            a, b = a + a_column, ($((:(opaque(b[$i] + b_row)) for i in 1:cld(N, 3))...),)
        end
        if p.relu
            $(every((i, j) -> :($(sum(i, j)) = relu($(sum(i, j))))))
        elseif p.gate != C_NULL
            $(touching((total, x, lanes) -> :($total = gate(load($V, $x, $lanes), $total)), :gate))
        end
        $(touching((total, x, lanes) -> :(store($x, $total, $lanes)), :c))
    end
    return quote
        $(Expr(:meta, :noinline))
        a_column, b_row, b_column = (p.a_column, p.b_row, p.b_column) .* sizeof(T)
        coming = p.coming.first
        @rolled for _ in 1:count
            @rolled for _ in 1:p.coming.lines
                prefetch(coming, Val(2))
                coming += p.coming.stride
            end
            @rolled for panel in 0:(p.panels - 1)
                row = panel * $(M * W)
                $tile
            end
            column += N
        end
        return nothing
    end
end

"Compute the columns from `from` up to `to` of strips that are `vectors` high."
@generated function multiply_strips(
    ::Val{W},
    p::Strips{T},
    vectors::Int,
    from::Int,
    to::Int,
) where {W, T}
    cases = map(1:(tile_vectors(W * sizeof(T)) + 1)) do M
        N = tile_columns(W * sizeof(T), M)
        edges = (:(n == $n && tiles(Val(W), Val($M), Val($n), p, from, 1)) for n in 1:4)
        return quote
            if vectors == $M
                count, rest = divrem(to - from, $N)
                # With fewer than six sums, each multiply-add would wait for the one before.
                $(M == 2) && count > 0 && rest in (1, 2, 5) && (count -= 1)
                count > 0 && tiles(Val(W), Val($M), Val($N), p, from, count)
                from += count * $N
                while from < to
                    n = min(4, to - from)
                    $(edges...)
                    from += n
                end
            end
        end
    end
    wide = map(wide_tiles(W * sizeof(T))) do N
        return :(
            vectors == 2 && to - from == $N && return tiles(Val(W), Val(2), Val($N), p, from, 1)
        )
    end
    return Expr(:block, wide..., cases..., :(return nothing))
end
