# Matrix products. This file picks a method by estimated cost, and blocks the work for the caches.
# The methods are register tiles (`tiles.jl`) over a packed left matrix (`pack.jl`), dot products
# for thin matrices (`dots.jl`), and skipping the right matrix's zeros (`skipping.jl`).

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

"How many of a factor's terms are zero. `SAMPLED` means that each step samples them to find out."
@enum Zeros FEW MANY SAMPLED

"""
A product in register tiles, or one that skips the `zeros` of `b`. Its units are slices if it is
batched. Otherwise they are groups of `row_unit` rows, or of columns if that is 0.
"""
struct TiledProduct{T, W} <: Kernel
    factors::Factors
    row_unit::Int
    zeros::Zeros
    "The usual vectors down a strip that skips."
    strip::Int
end

"A product with few rows or columns, as dot products along `k`. Its units are likewise."
struct DotProduct{T, W} <: Kernel
    factors::Factors
    row_unit::Int
end

column_unit(kernel::TiledProduct)::Int = kernel.zeros === FEW ? 1 : holding(kernel).columns
column_unit(::DotProduct)::Int = 1

"The most terms of the sum that are packed at once."
const PANEL_DEPTH = 320

"How many terms of the sum one pass takes. No result depends on it."
function panel_depth(f::Factors, lanes::Int)::Int
    most = PANEL_DEPTH
    # Each term of such a `b` takes a cache line, and each of a large, thin `a` a stream from
    # memory.
    if f.b.rows != 1 && f.k > PANEL_DEPTH ÷ 2
        most = f.n <= 24 && f.m * f.k > 100_000 ? 64 : 128
    end
    return f.k <= most ? f.k : round_up(cld(f.k, cld(f.k, most)), lanes)
end

"Strips of `a` are taken together up to this size, and stay in the first-level cache meanwhile."
const RESIDENT_BYTES = 20_000

function scratch_bytes(kernel::TiledProduct{T, W}) where {T, W}
    tiled = RESIDENT_BYTES + (PANEL_DEPTH + W) * W * sizeof(T) * (tile_vectors(W * sizeof(T)) + 1)
    return max(tiled, skipping_scratch(kernel))
end

@inline function element(::Type{T}, frame::Frame, x::Strided, row::Int, slice::Int) where {T}
    block, slice = x.block == 0 ? (0, slice) : divrem(slice, x.block)
    return ahead(locate(T, frame, x.address), row * x.rows + slice * x.slices + block * x.blocks)
end
@inline element(::Type{T}, ::Frame, ::Nothing, ::Int, ::Int) where {T} = Ptr{T}(C_NULL)
@inline column_stride(x::Union{Strided, Nothing})::Int = x === nothing ? 0 : x.columns

"Some of a product's results: rows from `top` up to `bottom`, and columns from `from` up to `to`."
struct Region
    slice::Int
    top::Int
    bottom::Int
    from::Int
    to::Int
end

"The results that some units of an unbatched product stand for."
function region_of(kernel::Union{TiledProduct, DotProduct}, from::Int, to::Int)::Region
    (; m, n), unit = kernel.factors, kernel.row_unit
    unit > 0 && return Region(0, from * unit, min(to * unit, m), 0, n)
    return Region(0, 0, m, from * column_unit(kernel), min(to * column_unit(kernel), n))
end

function execute(kernel::Union{TiledProduct, DotProduct}, frame::Frame, from::Int, to::Int)
    (; m, n, batches) = kernel.factors
    batches == 1 && return multiply(kernel, frame, region_of(kernel, from, to), false)
    for slice in from:(to - 1)
        multiply(kernel, frame, Region(slice, 0, m, 0, n), false)
    end
    return nothing
end

# A large product is shared by rows, since threads that shared its columns would each pack all of
# `a`.
function row_pieces(kernel::TiledProduct{T, W}, r::Region)::Int where {T, W}
    height = kernel.zeros === MANY ? min(8, kernel.strip) : 8
    return kernel.factors.k >= 96 ? cld(r.bottom - r.top, W) ÷ height : 0
end

function most_pieces(kernel::TiledProduct, from::Int, to::Int)::Int
    kernel.factors.batches == 1 || return to - from
    r = region_of(kernel, from, to)
    return row_pieces(kernel, r) > 1 ? row_pieces(kernel, r) : (r.to - r.from) ÷ 96
end

function execute_piece(
    kernel::TiledProduct{T, W},
    frame::Frame,
    from::Int,
    to::Int,
    piece::Int,
    pieces::Int,
) where {T, W}
    kernel.factors.batches == 1 ||
        return execute(kernel, frame, piece_range(from, to, piece, pieces)...)
    r = region_of(kernel, from, to)
    if row_pieces(kernel, r) <= 1
        unit = column_unit(kernel)
        left, right = r.from .+ unit .* piece_range(0, cld(r.to - r.from, unit), piece, pieces)
        return multiply(kernel, frame, Region(0, r.top, r.bottom, left, min(right, r.to)), false)
    end
    top, bottom = r.top .+ W .* piece_range(0, cld(r.bottom - r.top, W), piece, pieces)
    rows = Region(0, top, min(bottom, r.bottom), r.from, r.to)
    return multiply(kernel, frame, rows, frame.continues)
end

"The vectors down the next strips, and how many strips of that height to take together."
@inline function next_strips(
    ::Val{W},
    ::Type{T},
    rows::Int,
    columns::Int,
    depth::Int,
    room::Int,
) where {W, T}
    usual = columns in wide_tiles(W * sizeof(T)) ? 2 : tile_vectors(W * sizeof(T))
    vectors = cld(rows, W)
    vectors <= usual + 1 && return vectors, 1
    whole = min(rows ÷ (usual * W), vectors ÷ usual - (vectors % usual == 1))
    most = max(1, room ÷ (depth * usual * W * sizeof(T)))
    return usual, whole <= most ? whole : cld(whole, cld(whole, most))
end

"The part of `a` that the strips after these will pack, spread over `turns` columns of tiles."
@inline function coming_part(
    a::Ptr{T},
    layout::Strided,
    rows::Int,
    depth::Int,
    turns::Int,
) where {T}
    if layout.columns == 1 && layout.rows == depth
        return Coming(a, CACHE_LINE, cld(rows * depth * sizeof(T), CACHE_LINE * turns))
    elseif layout.rows == 1
        return Coming(a, layout.columns * sizeof(T), cld(depth, turns))
    end
    return Coming(a, 0, 0)
end

"`continues` says that the frame's last work was on other rows of the same product and columns."
function multiply(kernel::TiledProduct, frame::Frame, region::Region, continues::Bool)::Nothing
    skips(kernel, frame, region) || return multiply_tiles(kernel, frame, region)
    return multiply_skipping(kernel, frame, region, continues)
end

function multiply_tiles(kernel::TiledProduct{T, W}, frame::Frame, region::Region) where {T, W}
    (; slice, top, bottom, from, to) = region
    f = kernel.factors
    most = panel_depth(f, W)
    # A `b` that is strided along the sum takes a cache line for each term.
    k, room = 0, f.b.rows == 1 ? RESIDENT_BYTES : RESIDENT_BYTES - 2CACHE_LINE * most
    while k < f.k
        depth, row = min(most, f.k - k), top
        while row < bottom
            vectors, panels = next_strips(Val(W), T, bottom - row, to - from, depth, room)
            height, finishes = vectors * W, k + depth == f.k
            rows = min(height, bottom - row)
            source = ahead(element(T, frame, f.a, row, slice), k * f.a.columns)
            a, a_column, a_panel, next = source, f.a.columns, height, row + panels * rows
            # Packing pays once the strips are read often, unless they lie end to end already.
            if f.a.rows != 1 || rows % W != 0 || (to - from > 24 && a_column > panels * height)
                a, a_column, a_panel = Ptr{T}(frame.scratch), height, height * depth
                for i in 0:(panels - 1)
                    strip = ahead(source, i * height * f.a.rows)
                    pack(Val(W), ahead(a, i * a_panel), strip, f.a, rows, depth)
                end
            end
            coming = Coming(C_NULL, 0, 0)
            if next < f.m && to - from > 24
                after = ahead(source, (next - row) * f.a.rows)
                coming = coming_part(
                    after,
                    f.a,
                    min(next - row, f.m - next),
                    depth,
                    (to - from) ÷ 6,
                )
            end
            start = k == 0 ? f.start : f.c
            strips = Strips{T}(
                a,
                a_column,
                a_panel,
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
                panels,
                rows,
                coming,
            )
            multiply_strips(Val(W), strips, vectors, from, to)
            row = next
        end
        k += depth
    end
    return nothing
end

"Estimated nanoseconds for one vector multiply-add, when they follow each other closely."
vector_cost(width::Int)::Float64 = width == 16 ? 0.3 : 0.17

"Estimated nanoseconds to multiply one slice in tiles, and to pack `a` for it."
function tiled_cost(a::View, b::View, width::Int)::Tuple{Float64, Float64}
    vectors, n, k = cld(size(a, 1), lanes_of(a.type, width)), size(b, 2), size(a, 2)
    packing = is_contiguous(a, 1) ? 0.5 : is_contiguous(a, 2) ? 1.2 : 0.5width
    return vectors * n * (k + 4) * vector_cost(width), vectors * k * packing
end

function dot_cost(a::View, b::View, width::Int)::Float64
    is_contiguous(a, 2) && is_contiguous(b, 1) || return Inf
    m, n, vectors = size(a, 1), size(b, 2), cld(size(a, 2), lanes_of(a.type, width))
    return m * n * (1.8 + (min(m, n) == 1 ? 2.5 : 1.3) * vector_cost(width) * vectors)
end

product_cost(a::View, b::View, width::Int)::Float64 = min(
    sum(tiled_cost(a, b, width)),
    dot_cost(a, b, width),
)

is_per_step(view::View)::Bool = buffer_of(view).step_bytes > 0

"""
The rows in a unit, or 0 to divide by columns. Beside a small batch, each thread should keep its own
share of the weights and of their gradient. Per-step data is new to every thread anyway.
"""
function row_unit(a::View, b::View, as_dots::Bool, lanes::Int)::Int
    m, k, n = size(a, 1), size(a, 2), size(b, 2)
    as_dots && return is_per_step(b) && !is_per_step(a) && m >= 4 && n <= 8m ? 1 : 0
    return min(m, k) > n && m >= 8lanes && !(is_per_step(a) && n >= 4) ? 16 : 0
end

"""
`c = finish(start + a * b)`. The columns of `start` and `gate` must be contiguous. `rectified` says
that `b` has a ReLU's zeros.
"""
function product_instruction(
    c::View,
    a::View,
    b::View,
    start::Union{View, Nothing},
    gate::Union{View, Nothing},
    relu::Bool,
    rectified::Bool,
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
    (work, packing), dots = tiled_cost(a, b, width), dot_cost(a, b, width)
    lanes, as_dots = lanes_of(c.type, width), dots < work + packing
    as_dots && ((work, packing) = (dots, 0.0))
    unit = batches > 1 ? 0 : row_unit(a, b, as_dots, lanes)
    # Only data is whole before any region starts, so only there can all of them take one sample.
    zeros = as_dots || !may_skip(factors, c.type, lanes) ?
        FEW :
        rectified ? MANY : is_per_step(b) ? SAMPLED : FEW
    zeros === MANY && (work *= 0.75)
    kernel = as_dots ?
        DotProduct{c.type, lanes}(factors, unit) :
        TiledProduct{c.type, lanes}(factors, unit, zeros, strip_vectors(4width))
    axis, span = batches > 1 ? (3, 1) : unit > 0 ? (1, unit) : (2, column_unit(kernel))
    factor(x::View, along::Int) =
        size(x, 4) > 1 ? Access(x, false, 4, 1, size(x, 3), 1) : reading(x, along, span)
    accesses = [
        factor(a, axis == 2 ? 0 : axis),
        factor(b, unit > 0 ? 0 : axis),
        writing(c, axis, span),
    ]
    append!(accesses, (reading(view, axis, span) for view in (start, gate) if view !== nothing))
    work = max(work, memory_cost(accesses) / batches)
    axis == 2 && return Instruction(kernel, accesses, cld(n, span), work, packing)
    return Instruction(kernel, accesses, cld(size(c, axis), span), batches * (work + packing))
end
