# Convolution, on planes in scratch (`windows.jl`). Vectors run along the pixels, so any number of
# channels fills them, and arrays keep the layout that torch and Flux give them.
#
# The input's axes are three of space, its channels, groups and images. The weights' are three of
# taps, the input's channels, the result's channels and groups.

"One term of a sum: its byte offsets from a place in the planes, and from a channel's weights."
struct Term
    pixel::Int
    weight::Int
end

"The work for the outputs that share their taps."
struct Pass
    terms::Vector{Term}
    "The byte offsets of the vectors. The last is repeated to fill a tile."
    vectors::Vector{Int}
    result::Transfer
end

"A view's address, and the elements from one group, and from one batch of images, to the next."
struct Batched
    address::Address
    group::Int
    batch::Int
end

@inline function locate(::Type{T}, frame::Frame, x::Batched, group::Int, batch::Int) where {T}
    return ahead(locate(T, frame, x.address), group * x.group + batch * x.batch)
end

"Its units are the groups of each batch of a few images."
struct Convolution{T, W} <: Kernel
    x::Batched
    w::Batched
    y::Batched
    filling::Vector{Transfer}
    passes::Vector{Pass}
    groups::Int
    channels::Int
    "The channels across a tile, and the bytes between two channels' weights and results."
    across::Int
    weight_step::Int
    result_step::Int
    "The bytes of the input's planes. Those of the results follow them."
    input_bytes::Int
    "Whether the planes outweigh the weights, so that each tile of them is best read only once."
    pixels_first::Bool
end

scratch_bytes(k::Convolution)::Int = k.input_bytes + k.channels * k.result_step

"The numbers of channels that a tile may have."
const TILE_CHANNELS = (6, 4, 3, 1)

"The vectors in a tile of `channels`: as many as leave registers for the factors."
function tile_pixels(register_bytes::Int, channels::Int)::Int
    return channels == 1 ? 8 : min(6, (register_count(register_bytes) - 1) ÷ (channels + 1))
end

"Compute one tile: the vectors listed at `vectors`, of `N` channels."
@generated function convolve_tile(
    ::Val{W},
    ::Val{N},
    kernel::Convolution{T},
    terms::Vector{Term},
    planes::Ptr{T},
    vectors::Ptr{Int},
    weights::Ptr{T},
    results::Ptr{T},
) where {W, N, T}
    V, M = Vec{W, T}, tile_pixels(W * sizeof(T), N)
    sums = [Symbol(:sum_, i, :_, j) for i in 1:M, j in 1:N]
    place, pixels = [Symbol(:place_, i) for i in 1:M], [Symbol(:pixels_, i) for i in 1:M]
    products = map(1:N) do j
        factor = :(factor = $V(unsafe_load($(j <= 3 ? :near : :far) + $((j - 1) % 3) * step)))
        updates = (:($(sums[i, j]) = muladd($(pixels[i]), factor, $(sums[i, j]))) for i in 1:M)
        return Expr(:block, factor, updates...)
    end
    stores = [
        :(store(results + $(j - 1) * apart + unsafe_load(vectors, $i), $(sums[i, j])))
        for i in 1:M, j in 1:N
    ]
    return quote
        $(Expr(:meta, :noinline))
        step, apart = kernel.weight_step, kernel.result_step
        $((:($(place[i]) = opaque(planes + unsafe_load(vectors, $i))) for i in 1:M)...)
        $((:($name = zero($V)) for name in sums)...)
        term, stop = pointer(terms), pointer(terms) + sizeof(terms)
        @rolled while term < stop
            (; pixel, weight) = unsafe_load(term)
            near = opaque(weights + weight)
            far = $(N > 3 ? :(opaque(near + 3step)) : :near)
            $((:($(pixels[i]) = load($V, $(place[i]) + pixel)) for i in 1:M)...)
            $(products...)
            term = ahead(term, 1)
        end
        $(stores...)
        return nothing
    end
end

function convolve(
    across::Val{N},
    kernel::Convolution{T, W},
    pass::Pass,
    planes::Ptr{T},
    weights::Ptr{T},
) where {N, T, W}
    down = tile_pixels(W * sizeof(T), N)
    tiles, blocks = length(pass.vectors) ÷ down, cld(kernel.channels, N)
    outer, inner = kernel.pixels_first ? (tiles, blocks) : (blocks, tiles)
    for i in 0:(outer - 1), j in 0:(inner - 1)
        tile, block = kernel.pixels_first ? (i, j) : (j, i)
        # The last block of channels overlaps the one before.
        channel = min(block * N, kernel.channels - N)
        vectors = pointer(pass.vectors, 1 + tile * down)
        w = weights + channel * kernel.weight_step
        results = planes + kernel.input_bytes + channel * kernel.result_step
        convolve_tile(Val(W), across, kernel, pass.terms, planes, vectors, w, results)
    end
    return nothing
end

clear!(p::Ptr, bytes::Int) = ccall(:memset, Ptr{Cvoid}, (Ptr{Cvoid}, Cint, Csize_t), p, 0, bytes)

"The width that copies of `T` are compiled for, in a kernel with `W` lanes of it."
copy_width(::Type{T}, ::Val{W}) where {T, W} = Val(W * sizeof(T) ÷ 4)

function execute(kernel::Convolution{T, W}, frame::Frame, from::Int, to::Int) where {T, W}
    planes, width = Ptr{T}(frame.scratch), copy_width(T, Val(W))
    # Each unit fills the same places, so the padding stays zero.
    frame.continues || clear!(planes, kernel.input_bytes)
    for unit in from:(to - 1)
        batch, group = divrem(unit, kernel.groups)
        x, w, y = map(a -> locate(T, frame, a, group, batch), (kernel.x, kernel.w, kernel.y))
        foreach(t -> transfer(width, t, planes, x), kernel.filling)
        for pass in kernel.passes
            kernel.across == 6 && convolve(Val(6), kernel, pass, planes, w)
            kernel.across == 4 && convolve(Val(4), kernel, pass, planes, w)
            kernel.across == 3 && convolve(Val(3), kernel, pass, planes, w)
            kernel.across == 1 && convolve(Val(1), kernel, pass, planes, w)
            transfer(width, pass.result, y, planes + kernel.input_bytes)
        end
    end
    return nothing
end

"The three axes of space of `x`, then the axes `images` and `channels`, from a given address."
function planar(x::View, images::Int, channels::Int)::View
    kept = [1, 2, 3, images, channels]
    dims, strides = Int[size(x, i) for i in kept], Int[stride(x, i) for i in kept]
    return View(Address(SCRATCH, 0), x.type, dims, strides)
end

"Estimated nanoseconds for a tile's term. A narrow tile is bound by its loads."
function term_cost(down::Int, across::Int, width::Int)::Float64
    return max(down * across * vector_cost(width), (1.5down + across + 2) * 0.16)
end

"How much slower a kernel is for working on `bytes` at a time."
cache_penalty(bytes::Int)::Float64 = 1 + 0.1 * (bytes > 30_000) + 0.3 * (bytes > 300_000)

function convolution_instruction(y::View, x::View, w::View, p::Planes, width::Int)::Instruction
    type, lanes, bytes = y.type, lanes_of(y.type, width), element_bytes(y)
    channels, groups, batches = size(y, 4), size(y, 5), size(y, 6) ÷ p.images
    phases = choices(Vector{OutputPhase}[axis.outputs for axis in p.axes])
    counts = Vector{Int}[Int[length(axis.outputs) for axis in phase] for phase in phases]
    covers = Vector{Int}[bytes .* cover(p, each, lanes) for each in counts]
    function tiles_cost(across::Int)::Float64
        down = tile_pixels(4width, across)
        tiles = cld(length(covers[1]), down) * cld(channels, across)
        return across > channels ? Inf : tiles * term_cost(down, across, width)
    end
    across, passes = argmin(tiles_cost, TILE_CHANNELS), Pass[]
    for (phase, dims, vectors) in zip(phases, counts, covers)
        terms = Term[
            Term(tap_offset(p, taps), sum(axis -> taps[axis].tap * stride(w, axis), 1:3))
            for taps in choices(Vector{Tap}[axis.taps for axis in phase])
        ]
        terms = Term[
            Term(bytes * (pixel + i * channel_size(p)), bytes * (weight + i * stride(w, 4)))
            for i in 0:(size(x, 4) - 1)
            for (; pixel, weight) in terms
        ]
        append!(vectors, fill(vectors[end], mod(-length(vectors), tile_pixels(4width, across))))
        results = plane_view(p, type, dims, channels, p.size)
        attrs = Int[n for axis in phase for n in (first(axis.outputs), step(axis.outputs))]
        target = window(planar(y, 6, 4), attrs, results.dims)
        push!(passes, Pass(terms, vectors, Transfer(target, results)))
    end
    input_bytes = bytes * size(x, 4) * channel_size(p)
    kernel = Convolution{type, lanes}(
        Batched(x.address, stride(x, 5), stride(x, 6) * p.images),
        Batched(w.address, stride(w, 6), 0),
        Batched(y.address, stride(y, 5), stride(y, 6) * p.images),
        filling_transfers(p, planar(x, 6, 4)),
        passes,
        groups,
        channels,
        across,
        bytes * stride(w, 5),
        bytes * p.size,
        input_bytes,
        input_bytes > bytes * length(w) ÷ groups,
    )
    copies = Transfer[kernel.filling; Transfer[pass.result for pass in passes]]
    cost = tiles_cost(across) * sum(pass -> length(pass.terms) + 5, passes)
    cost += sum(t -> transfer_cost(t, width), copies) + 50
    cost *= cache_penalty(scratch_bytes(kernel)) * groups * batches
    by_image(view::View, writes::Bool) = Access(view, writes, 6, p.images, groups, p.images)
    accesses = [by_image(x, false), reading(w), by_image(y, true)]
    return Instruction(kernel, accesses, groups * batches, cost, input_bytes / 50)
end

"The planes worth trying for `images` images of `channels`, when `fewest` batches are wanted."
function candidate_planes(
    slides::Vector{Slide},
    images::Int,
    channels::Int,
    fewest::Int,
    lanes::Int,
)::Vector{Planes}
    axes, found = map(PlaneAxis, slides), Planes[]
    for count in 1:clamp(images ÷ fewest, 1, 64), images_first in (false, true)
        images % count == 0 && (!images_first || 2count > lanes) || continue
        p = Planes(axes, count, images_first, lanes)
        (count == 1 || channels * channel_size(p) <= 100_000) && push!(found, p)
    end
    return found
end

cheapest(options::Vector{Instruction})::Instruction = argmin(x -> x.cost, options)

"The convolution of `x` with `w`, into the dense `y`."
function convolution_instruction(y::View, x::View, w::View, slides::Vector{Slide}, width::Int)
    lanes, fewest = lanes_of(y.type, width), size(y, 5) > 1 ? 1 : 2
    planes = candidate_planes(slides, size(y, 6), size(x, 4), fewest, lanes)
    return cheapest(Instruction[convolution_instruction(y, x, w, p, width) for p in planes])
end
