# Copying the left matrix of a product into the order in which tiles read it.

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

"Whether `rows` rows of a matrix are laid out as `pack` would leave them."
@inline function is_packed(::Val{W}, first::Ptr{T}, a::Strided, rows::Int)::Bool where {W, T}
    return a.rows == 1 && a.columns == rows && rows % W == 0 && UInt(first) % (W * sizeof(T)) == 0
end

"""
Copy `rows × depth` elements of a strided matrix to columns of whole vectors. The last vector ends
at the last row, or is filled with zeros if it is the only one. There must be room for `depth`
rounded up to a multiple of `W`.
"""
@noinline function pack(
    ::Val{W},
    target::Ptr{T},
    source::Ptr{T},
    a::Strided,
    rows::Int,
    depth::Int,
) where {W, T}
    V, height, lanes = Vec{W, T}, round_up(rows, W), min(rows, W)
    @inline first_row(i::Int) = min(i, rows - lanes)
    if a.rows == 1 && rows >= W
        @rolled for k in 0:(depth - 1)
            t, s = ahead(target, k * height), ahead(source, k * a.columns)
            @rolled for i in 0:(height ÷ W - 1)
                store(ahead(t, i * W), load(V, ahead(s, first_row(i * W))))
            end
        end
    elseif a.rows == 1 || rows == 1
        @rolled for k in 0:(depth - 1)
            store(ahead(target, k * W), load(V, ahead(source, k * a.columns), rows))
        end
    elseif a.columns == 1
        for i in 0:W:(rows - 1), k in 0:W:(depth - 1)
            t, s = ahead(target, k * height + i), ahead(source, first_row(i) * a.rows + k)
            if lanes == W && k + W <= depth
                transpose_block(Val(W), t, height, s, a.rows, AllLanes(), AllLanes())
            else
                transpose_block(Val(W), t, height, s, a.rows, lanes, min(W, depth - k))
            end
        end
    else
        for k in 0:(depth - 1), i in 0:W:(rows - 1)
            t, s = ahead(target, k * height + i),
                ahead(source, first_row(i) * a.rows + k * a.columns)
            store(t, zero(V))
            @rolled for lane in 0:(lanes - 1)
                unsafe_store!(ahead(t, lane), unsafe_load(ahead(s, lane * a.rows)))
            end
        end
    end
    return nothing
end
