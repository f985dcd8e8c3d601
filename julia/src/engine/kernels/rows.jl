# A map's operations between its elements and its columns: reductions, and broadcasts.

"""
Reduce `rows` elements. Two vectors of partial results hide each step's latency. An extreme ignores
NaN as it goes, which takes one instruction, and notes beside it whether it met one.

`codegen` takes the same steps in the same order, and so gives the same bits.
"""
@inline function reduce_rows(::Val{Op}, ::Val{W}, x::Ptr{T}, y::Ptr{T}, rows::Int) where {Op, W, T}
    V, adds = Vec{2W, T}, Op === :sum || Op === :dot
    neutral = V(adds ? zero(T) : IR.neutral(Op, T))
    @inline combine(a::Vec, b::Vec) = adds ? a + b : select(Op === :maximum ? a < b : b < a, b, a)
    @inline function absorbed(total::Vec, nan::Vec, i::Int, lanes)
        value = load(V, ahead(x, i), lanes)
        Op === :dot && return muladd(value, load(V, ahead(y, i), lanes), total), nan
        adds && return total + value, nan
        lanes isa Int && (value = select(first_lanes(Val(2W), lanes), value, neutral))
        return combine(total, value), nan | differs(value, value)
    end
    total, nan, i = neutral, Vec{2W, Bool}(false), 0
    @rolled while i + 2W <= rows
        (total, nan), i = absorbed(total, nan, i, AllLanes()), i + 2W
    end
    i < rows && ((total, nan) = absorbed(total, nan, i, rows - i))
    return lane_bits(nan) == 0 ? fold(combine, total) : T(NaN)
end

@noinline function reduce_block(
    op::Val,
    ::Type{T},
    kernel::Map{W},
    words::Ptr{Word},
    frame::Frame,
    start::Int,
    n::Int,
) where {T, W}
    rows, last = kernel.rows, unsafe_load(words).advance - 2
    out = locate(T, frame, operand(words, 0), start)
    x = locate(T, frame, operand(words, 1), start * rows)
    y = locate(T, frame, operand(words, last), start * rows)
    @rolled for j in 0:(n - 1)
        total = reduce_rows(op, Val(W), ahead(x, j * rows), ahead(y, j * rows), rows)
        unsafe_store!(ahead(out, j), total)
    end
    return nothing
end

let cases = map(ROW_REDUCTIONS) do (op, T)
    call = :(reduce_block($(Val(op)), $T, kernel, words, frame, start, n))
    return :(unsafe_load(words).slot == $(reduction_code(op, T)) && return $call)
end
    @eval function reduce_block(kernel::Map, words::Ptr{Word}, frame::Frame, start::Int, n::Int)
        $(cases...)
        return nothing
    end
end

"Fill each column of a register with one number."
@noinline function spread_block(
    ::Type{T},
    kernel::Map{W},
    words::Ptr{Word},
    frame::Frame,
    start::Int,
    n::Int,
) where {T, W}
    out, x = locate(T, frame, operand(words, 0), 0), locate(T, frame, operand(words, 1), start)
    # A column's last vector spills into the next, which is filled after it, or past the block.
    @rolled for j in 0:(n - 1)
        value = Vec{W, T}(unsafe_load(ahead(x, j)))
        fill_run(value, ahead(out, j * kernel.rows), round_up(kernel.rows, W))
    end
    return nothing
end
