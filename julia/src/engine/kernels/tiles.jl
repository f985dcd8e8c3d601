# The innermost parts of a matrix product: a tile of the result held in registers, and the packing
# of the left matrix for it. Vectors run down the result's columns.

"The vectors down a tile. AVX2 has 16 registers, and AVX-512 and NEON have 32."
tile_vectors(register_bytes::Int)::Int = register_bytes == 32 ? 2 : 4

"The columns across a tile that is `vectors` high."
tile_columns(vectors::Int)::Int = vectors == 1 ? 8 : 6

"A strip of a product's rows. Strides count elements, and a null pointer means that there is none."
struct Panel{T}
    a::Ptr{T}
    a_column::Int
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
    "The rows in the last vector."
    lanes::Int
end

"Compute `count` tiles of `M` vectors by `N` columns, beginning at `column`."
@generated function tiles(
    ::Val{W},
    ::Val{M},
    ::Val{N},
    p::Panel{T},
    column::Int,
    count::Int,
) where {W, M, N, T}
    V = Vec{W, T}
    sum(i, j) = Symbol(:sum_, i, :_, j)
    at(name, i, j) = :(ahead(p.$name, (column + $j) * p.$(Symbol(name, :_column)) + $(i * W)))
    every(f, vectors = 0:(M - 1)) = Expr(:block, (f(i, j) for j in 0:(N - 1) for i in vectors)...)
    # Only a column's last vector can be partial, and masks cost time on some processors.
    touching(f) = quote
        $(every((i, j) -> f(i, j, AllLanes()), 0:(M - 2)))
        if p.lanes == W
            $(every((i, j) -> f(i, j, AllLanes()), M - 1))
        else
            $(every((i, j) -> f(i, j, :(p.lanes)), M - 1))
        end
    end
    products = map(0:(N - 1)) do j
        updates = (
            :($(sum(i, j)) = muladd($(Symbol(:a_, i)), factor, $(sum(i, j))))
            for i in 0:(M - 1)
        )
        return Expr(:block, :(factor = $V(unsafe_load(ahead(b, $j * p.b_column)))), updates...)
    end
    return quote
        $(Expr(:meta, :noinline))
        for _ in 1:count
            if p.start == C_NULL
                $(every((i, j) -> :($(sum(i, j)) = zero($V))))
            else
                $(
                    touching(
                        (i, j, lanes) -> :($(sum(i, j)) = load($V, $(at(:start, i, j)), $lanes)),
                    )
                )
            end
            a, b = p.a, ahead(p.b, column * p.b_column)
            for _ in 1:p.depth
                $((:($(Symbol(:a_, i)) = load($V, ahead(a, $(i * W)))) for i in 0:(M - 1))...)
                $(products...)
                a, b = ahead(a, p.a_column), ahead(b, p.b_row)
            end
            if p.relu
                $(every((i, j) -> :($(sum(i, j)) = relu($(sum(i, j))))))
            elseif p.gate != C_NULL
                $(
                    touching(
                        (i, j, lanes) -> :(
                            $(sum(i, j)) = gate(load($V, $(at(:gate, i, j)), $lanes), $(sum(i, j)))
                        ),
                    )
                )
            end
            $(touching((i, j, lanes) -> :(store($(at(:c, i, j)), $(sum(i, j)), $lanes))))
            column += N
        end
        return nothing
    end
end

"Compute the columns from `from` up to `to` of a panel that is `vectors` high."
@generated function multiply_panel(
    ::Val{W},
    p::Panel{T},
    vectors::Int,
    from::Int,
    to::Int,
) where {W, T}
    cases = map(1:tile_vectors(W * sizeof(T))) do M
        N = tile_columns(M)
        # Narrower tiles finish the panel. Powers of two keep their number, and compile time, down.
        edges = map((4, 2, 1)) do n
            return :(rest & $n != 0 && (tiles(Val(W), Val($M), Val($n), p, from, 1); from += $n))
        end
        return quote
            if vectors == $M
                count, rest = divrem(to - from, $N)
                count > 0 && tiles(Val(W), Val($M), Val($N), p, from, count)
                from += count * $N
                $(edges...)
            end
        end
    end
    return Expr(:block, cases..., :(return nothing))
end

"Transpose up to `W` rows of `columns` elements into `W` whole vectors, filling with zeros."
@generated function transpose_block(
    ::Val{W},
    target::Ptr{T},
    to::Int,
    source::Ptr{T},
    from::Int,
    rows,
    columns,
) where {W, T}
    V, row = Vec{W, T}, [Symbol(:row_, i) for i in 1:W]
    present(i) = rows === AllLanes ? true : :($i <= rows)
    code = Any[
        :($(row[i]) = $(present(i)) ? load($V, ahead(source, $(i - 1) * from), columns) : zero($V))
        for i in 1:W
    ]
    # Each round swaps the off-diagonal quarters of every square of twice `size`.
    for size in 2 .^ (0:(trailing_zeros(W) - 1)), i in 0:(W - 1)
        i & size == 0 || continue
        low = Tuple(lane & size == 0 ? lane : W + lane - size for lane in 0:(W - 1))
        x, y = row[i + 1], row[i + size + 1]
        push!(
            code,
            :(($x, $y) = (shuffle($x, $y, Val($low)), shuffle($x, $y, Val($(low .+ size))))),
        )
    end
    append!(code, (:(store(ahead(target, $(i - 1) * to), $(row[i]))) for i in 1:W))
    return Expr(:block, Expr(:meta, :inline), code..., :(return nothing))
end

"""
Copy `rows × depth` elements of a strided matrix to columns of whole vectors, filling with zeros.
There must be room for `depth` rounded up to a multiple of `W`.
"""
@noinline function pack(
    ::Val{W},
    target::Ptr{T},
    source::Ptr{T},
    a::Strided,
    rows::Int,
    depth::Int,
) where {W, T}
    height = round_up(rows, W)
    if a.rows == 1 || rows == 1
        for k in 0:(depth - 1)
            t, s = ahead(target, k * height), ahead(source, k * a.columns)
            each_vector(
                (i, lanes) -> store(ahead(t, i), load(Vec{W, T}, ahead(s, i), lanes)),
                Val(W),
                rows,
            )
        end
    elseif a.columns == 1
        for i in 0:W:(rows - 1), k in 0:W:(depth - 1)
            t, s = ahead(target, k * height + i), ahead(source, i * a.rows + k)
            if i + W <= rows && k + W <= depth
                transpose_block(Val(W), t, height, s, a.rows, AllLanes(), AllLanes())
            else
                transpose_block(Val(W), t, height, s, a.rows, rows - i, min(W, depth - k))
            end
        end
    else
        for k in 0:(depth - 1), i in 0:(height - 1)
            value = i < rows ? unsafe_load(ahead(source, i * a.rows + k * a.columns)) : zero(T)
            unsafe_store!(ahead(target, k * height + i), value)
        end
    end
    return nothing
end
