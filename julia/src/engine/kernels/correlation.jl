# A convolution with many taps and few outputs, as the gradient of a layer's weights is. There the
# "weights" are the gradient of the layer's result, and the axis that is summed is the batch.
# Vectors run along the taps, and each output is a dot product of two planes (`windows.jl`).
#
# The lanes between rows multiply a pixel by zero. So an input that isn't finite may spoil more of
# its channel's results than the sum as written would.

"""
Its units are the groups of each slice of the summed axis. Each slice has results of its own, which
are added up afterwards.
"""
struct Correlation{T, W} <: Kernel
    x::Batched
    w::Batched
    y::Batched
    filling::Vector{Transfer}
    weights::Transfer
    "For each output of one channel, its byte offsets in the planes and in the results."
    outputs::Vector{Term}
    vectors::Vector{Int}
    groups::Int
    "The batches in a slice."
    batches::Int
    channels::Int
    "The bytes between two channels' weights, and their results."
    weight_step::Int
    result_step::Int
    input_bytes::Int
end

scratch_bytes(k::Correlation)::Int = k.input_bytes + k.channels * k.weight_step

"The most channels in a tile of four outputs."
correlated_channels(register_bytes::Int)::Int = register_count(register_bytes) > 16 ? 4 : 3

"Add the dot products of `N` channels of weights to each of the kernel's outputs."
@generated function correlate(
    ::Val{N},
    kernel::Correlation{T, W},
    planes::Ptr{T},
    weights::Ptr{T},
    results::Ptr{T},
) where {N, T, W}
    V, sums = Vec{W, T}, [Symbol(:sum_, i, :_, j) for i in 1:4, j in 1:N]
    factors, pixels = [Symbol(:factor_, j) for j in 1:N], [Symbol(:pixels_, i) for i in 1:4]
    products = map(1:4) do i
        updates = (:($(sums[i, j]) = muladd(x, $(factors[j]), $(sums[i, j]))) for j in 1:N)
        return Expr(:block, :(x = load($V, $(pixels[i]) + at)), updates...)
    end
    totals = (:(four_sums(($(sums[:, j]...),))) for j in 1:N)
    return quote
        $(Expr(:meta, :noinline))
        (; outputs, vectors, weight_step, result_step) = kernel
        channel = ($((:(opaque(weights + $(j - 1) * weight_step)) for j in 1:N)...),)
        @inbounds for first in 0:4:(length(outputs) - 1)
            # At the end, the last output is repeated.
            $(
                (
                    :($(pixels[i]) = opaque(planes + outputs[min(first + $i, end)].pixel))
                    for i in 1:4
                )...
            )
            $((:($name = zero($V)) for name in sums)...)
            vector, stop = pointer(vectors), pointer(vectors) + sizeof(vectors)
            @rolled while vector < stop
                at = unsafe_load(vector)
                $((:($(factors[j]) = load($V, channel[$j] + at)) for j in 1:N)...)
                $(products...)
                vector = ahead(vector, 1)
            end
            totals = ($(totals...),)
            for i in 1:min(4, length(outputs) - first), j in 1:N
                result = results + outputs[first + i].weight + (j - 1) * result_step
                unsafe_store!(result, unsafe_load(result) + totals[j][i])
            end
        end
        return nothing
    end
end

function execute(kernel::Correlation{T, W}, frame::Frame, from::Int, to::Int) where {T, W}
    planes, width = Ptr{T}(frame.scratch), copy_width(T, Val(W))
    weights, most = planes + kernel.input_bytes, correlated_channels(W * sizeof(T))
    blocks = cld(kernel.channels, most)
    frame.continues || clear!(planes, scratch_bytes(kernel))
    for unit in from:(to - 1)
        slice, group = divrem(unit, kernel.groups)
        y = locate(T, frame, kernel.y, group, slice)
        clear!(y, kernel.channels * kernel.result_step)
        for batch in (slice * kernel.batches):((slice + 1) * kernel.batches - 1)
            x = locate(T, frame, kernel.x, group, batch)
            foreach(t -> transfer(width, t, planes, x), kernel.filling)
            transfer(width, kernel.weights, weights, locate(T, frame, kernel.w, group, batch))
            for block in 0:(blocks - 1)
                first, stop = piece_range(0, kernel.channels, block, blocks)
                w, results = weights + first * kernel.weight_step, y + first * kernel.result_step
                stop - first == 1 && correlate(Val(1), kernel, planes, w, results)
                stop - first == 2 && correlate(Val(2), kernel, planes, w, results)
                stop - first == 3 && correlate(Val(3), kernel, planes, w, results)
                most > 3 && stop - first == 4 && correlate(Val(4), kernel, planes, w, results)
            end
        end
    end
    return nothing
end

"`y` is dense, with three axes of space, then images, channels, groups and slices."
function correlation_instruction(y::View, x::View, w::View, p::Planes, width::Int)::Instruction
    type, lanes, bytes = y.type, lanes_of(y.type, width), element_bytes(y)
    channels, groups, slices = size(y, 5), size(y, 6), size(y, 7)
    offsets = Term[
        Term(tap_offset(p, taps), sum(axis -> taps[axis].tap * stride(y, axis), 1:3))
        for taps in choices(Vector{Tap}[only(axis.outputs).taps for axis in p.axes])
    ]
    outputs = Term[
        Term(bytes * (pixel + i * channel_size(p)), bytes * (weight + i * stride(y, 4)))
        for i in 0:(size(y, 4) - 1)
        for (; pixel, weight) in offsets
    ]
    taps = Int[size(w, axis) for axis in 1:3]
    weights = plane_view(p, type, taps, channels, p.size)
    kernel = Correlation{type, lanes}(
        Batched(x.address, stride(x, 5), stride(x, 4) * p.images),
        Batched(w.address, stride(w, 6), stride(w, 4) * p.images),
        Batched(y.address, stride(y, 6), stride(y, 7)),
        filling_transfers(p, planar(x, 4, 6)),
        Transfer(weights, window(planar(w, 4, 5), Int[], weights.dims)),
        outputs,
        bytes .* cover(p, taps, lanes),
        groups,
        size(x, 4) ÷ (p.images * slices),
        channels,
        bytes * p.size,
        bytes * prod(axis -> size(y, axis), 1:4),
        bytes * size(x, 6) * channel_size(p),
    )
    blocks = cld(channels, correlated_channels(4width))
    tile = length(kernel.vectors) * term_cost(4, cld(channels, blocks), width) + 15
    cost = cld(length(outputs), 4) * blocks * tile + 50
    cost += sum(t -> transfer_cost(t, width), Transfer[kernel.filling; kernel.weights])
    cost *= cache_penalty(scratch_bytes(kernel) ÷ 4) * kernel.batches * groups * slices
    span = size(x, 4) ÷ slices
    accesses = [
        Access(x, false, 4, span, groups, span),
        Access(w, false, 4, span, groups, span),
        Access(y, true, 7, 1, groups, 1),
    ]
    return Instruction(kernel, accesses, groups * slices, cost, scratch_bytes(kernel) / 50)
end

function correlation_instruction(y::View, x::View, w::View, slides::Vector{Slide}, width::Int)
    images, channels = size(x, 4) ÷ size(y, 7), size(y, 4) + size(y, 5)
    planes = candidate_planes(map(exchanged, slides), images, channels, 1, lanes_of(y.type, width))
    return cheapest(Instruction[correlation_instruction(y, x, w, p, width) for p in planes])
end
