"The operands of `c = finish(start + a * b)`, where `finish` is ReLU, a gate or nothing."
struct Factors
    a::Strided
    b::Strided
    c::Strided
    start::Union{Strided, Nothing}
    gate::Union{Strided, Nothing}
    relu::Bool
    m::Int
    n::Int
    k::Int
    batches::Int
end

"A product in register tiles. Its units are columns, or slices if it is batched."
struct TiledProduct{T, W} <: Kernel
    factors::Factors
end

"A product with few rows or columns, as dot products along `k`. Its units are like `TiledProduct`'s."
struct DotProduct{T, W} <: Kernel
    factors::Factors
end

"The part of the sum that is packed at once. A panel then fits the second-level cache."
const PANEL_DEPTH = 512

scratch_bytes(::TiledProduct{T, W}) where {T, W} = PANEL_DEPTH *
    W *
    sizeof(T) *
    tile_vectors(W * sizeof(T))

@inline function element(::Type{T}, frame::Frame, x::Strided, row::Int, slice::Int) where {T}
    return ahead(locate(T, frame, x.address), row * x.rows + slice * x.slices)
end
@inline element(::Type{T}, ::Frame, ::Nothing, ::Int, ::Int) where {T} = Ptr{T}(C_NULL)
@inline column_stride(x::Union{Strided, Nothing})::Int = x === nothing ? 0 : x.columns

function execute(kernel::Union{TiledProduct, DotProduct}, frame::Frame, from::Int, to::Int)
    kernel.factors.batches == 1 && return multiply(kernel, frame, 0, from, to)
    for slice in from:(to - 1)
        multiply(kernel, frame, slice, 0, kernel.factors.n)
    end
    return nothing
end

function multiply(
    kernel::TiledProduct{T, W},
    frame::Frame,
    slice::Int,
    from::Int,
    to::Int,
) where {T, W}
    f, height = kernel.factors, W * tile_vectors(W * sizeof(T))
    for k in 0:PANEL_DEPTH:(f.k - 1), row in 0:height:(f.m - 1)
        depth, rows = min(PANEL_DEPTH, f.k - k), min(height, f.m - row)
        vectors, finishes = cld(rows, W), k + depth == f.k
        a, a_column = ahead(element(T, frame, f.a, row, slice), k * f.a.columns), f.a.columns
        # Packing pays once a panel is read often, unless its columns lie end to end already.
        if f.a.rows != 1 || rows % W != 0 || (to - from > 24 && a_column > height)
            pack(Val(W), Ptr{T}(frame.scratch), a, f.a, rows, depth)
            a, a_column = Ptr{T}(frame.scratch), vectors * W
        end
        start = k == 0 ? f.start : f.c
        panel = Panel{T}(
            a,
            a_column,
            element(T, frame, f.b, k, slice),
            f.b.rows,
            f.b.columns,
            element(T, frame, f.c, row, slice),
            f.c.columns,
            element(T, frame, start, row, slice),
            column_stride(start),
            finishes ? element(T, frame, f.gate, row, slice) : Ptr{T}(C_NULL),
            column_stride(f.gate),
            finishes && f.relu,
            depth,
            rows - (vectors - 1) * W,
        )
        multiply_panel(Val(W), panel, vectors, from, to)
    end
    return nothing
end

"The dot products of `shared` with four vectors that start at `others`, in the first four lanes."
@inline function four_dots(::Val{W}, shared::Ptr{T}, others::NTuple{4, Ptr{T}}, n::Int) where {W, T}
    V = Vec{W, T}
    @inline function add(sums, i, lanes)
        x = load(V, ahead(shared, i), lanes)
        return ntuple(@inline(j -> muladd(load(V, ahead(others[j], i), lanes), x, sums[j])), Val(4))
    end
    sums, i = ntuple(_ -> zero(V), Val(4)), 0
    while i + W <= n
        sums, i = add(sums, i, AllLanes()), i + W
    end
    i < n && (sums = add(sums, i, n - i))
    return map(@inline(x -> fold(+, x)), sums)
end

function multiply(
    kernel::DotProduct{T, W},
    frame::Frame,
    slice::Int,
    from::Int,
    to::Int,
) where {T, W}
    f = kernel.factors
    a, b, c = element(T, frame, f.a, 0, slice),
        element(T, frame, f.b, 0, slice),
        element(T, frame, f.c, 0, slice)
    start, gate = element(T, frame, f.start, 0, slice), element(T, frame, f.gate, 0, slice)
    start_column, gate_column = column_stride(f.start), column_stride(f.gate)
    @inline function finish(value::T, i::Int, j::Int)
        start == C_NULL || (value += unsafe_load(ahead(start, i + j * start_column)))
        reference = gate == C_NULL ?
            (f.relu ? value : one(T)) :
            unsafe_load(ahead(gate, i + j * gate_column))
        return unsafe_store!(ahead(c, i + j * f.c.columns), ifelse(reference <= 0, zero(T), value))
    end
    # Four at a time along the longer side. At its end, the last one is repeated.
    if f.m >= f.n
        for i in 0:4:(f.m - 1), j in from:(to - 1)
            rows = ntuple(@inline(r -> min(i + r, f.m) - 1), Val(4))
            sums = four_dots(
                Val(W),
                ahead(b, j * f.b.columns),
                map(@inline(r -> ahead(a, r * f.a.rows)), rows),
                f.k,
            )
            ntuple(@inline(r -> finish(sums[r], rows[r], j)), Val(4))
        end
    else
        for j in from:4:(to - 1), i in 0:(f.m - 1)
            columns = ntuple(@inline(r -> min(j + r, to) - 1), Val(4))
            sums = four_dots(
                Val(W),
                ahead(a, i * f.a.rows),
                map(@inline(r -> ahead(b, r * f.b.columns)), columns),
                f.k,
            )
            ntuple(@inline(r -> finish(sums[r], i, columns[r])), Val(4))
        end
    end
    return nothing
end

"Estimated nanoseconds for one vector multiply-add, when they follow each other closely."
vector_cost(width::Int)::Float64 = width == 16 ? 0.3 : 0.17

"Estimated nanoseconds to multiply one slice in tiles, and to pack `a` for it."
function tiled_cost(a::View, b::View, width::Int)::Tuple{Float64, Float64}
    vectors, n, k = cld(size(a, 1), lanes_of(a.type, width)), size(b, 2), size(a, 2)
    packing = is_contiguous(a, 1) ? 0.6 : is_contiguous(a, 2) ? 1.6 : 0.5width
    return vectors * n * (k + 3) * vector_cost(width), vectors * k * packing
end

function dot_cost(a::View, b::View, width::Int)::Float64
    is_contiguous(a, 2) && is_contiguous(b, 1) || return Inf
    return size(a, 1) *
        size(b, 2) *
        (2.5 + 2vector_cost(width) * cld(size(a, 2), lanes_of(a.type, width)))
end

product_cost(a::View, b::View, width::Int)::Float64 = min(
    sum(tiled_cost(a, b, width)),
    dot_cost(a, b, width),
)

"`c = finish(start + a * b)`. The columns of `start` and `gate` must be contiguous."
function product_instruction(
    c::View,
    a::View,
    b::View,
    start::Union{View, Nothing},
    gate::Union{View, Nothing},
    relu::Bool,
    width::Int,
)::Instruction
    m, n, batches = size(c, 1), size(c, 2), size(c, 3)
    optional(view) = view === nothing ? nothing : Strided(view)
    factors = Factors(
        Strided(a),
        Strided(b),
        Strided(c),
        optional(start),
        optional(gate),
        relu,
        m,
        n,
        size(a, 2),
        batches,
    )
    axis = batches == 1 ? 2 : 3
    accesses = [reading(a, batches == 1 ? 0 : 3), reading(b, axis), writing(c, axis)]
    append!(accesses, (reading(view, axis) for view in (start, gate) if view !== nothing))
    (work, packing), dots = tiled_cost(a, b, width), dot_cost(a, b, width)
    kind = dots < work + packing ? DotProduct : TiledProduct
    kind === DotProduct && ((work, packing) = (dots, 0.0))
    kernel = kind{c.type, lanes_of(c.type, width)}(factors)
    batches == 1 && return Instruction(kernel, accesses, n, work, packing)
    return Instruction(kernel, accesses, batches, batches * (work + packing))
end
