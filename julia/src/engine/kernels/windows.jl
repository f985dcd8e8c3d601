# The memory layout that lets a convolution run on whole vectors of pixels.
#
# A kernel copies a few images into scratch *planes*, with their padding, and split by phase if it
# strides. There each tap reads at one fixed offset from its output's position, whatever the stride
# and the dilation. So a vector of neighbouring outputs reads a vector of neighbouring pixels, and
# no table of patches is needed. Lanes that fall between two rows compute values that nothing reads.

"""
A window's way along one axis. Output `o` and tap `t`, both from 0, read position `o * stride + t *
dilation - padding` of an input whose elements are `spacing` apart, with zeros between and around.
"""
struct Slide
    inputs::Int
    taps::Int
    outputs::Int
    stride::Int
    dilation::Int
    padding::Int
    spacing::Int
end

"The same products, summed over the outputs for each tap."
exchanged(s::Slide) = Slide(s.inputs, s.outputs, s.taps, s.dilation, s.stride, s.padding, s.spacing)

"A tap, and the input that it reads for the first output of a phase."
const Tap = @NamedTuple{tap::Int, input::Int}

"The outputs along one axis that share their taps. With no spacing, all do."
struct OutputPhase
    outputs::StepRange{Int, Int}
    taps::Vector{Tap}
end

"One axis of the planes. Place `u` of the phase `a` holds input `a + step * (u + lowest)`."
struct PlaneAxis
    inputs::Int
    step::Int
    phases::Vector{Int}
    lowest::Int
    pitch::Int
    outputs::Vector{OutputPhase}
end

function PlaneAxis(s::Slide)
    period, step = (s.spacing, s.stride) .÷ gcd(s.stride, s.spacing)
    outputs = map(0:(min(period, s.outputs) - 1)) do first
        phase = OutputPhase(first:period:(s.outputs - 1), Tap[])
        for tap in 0:(s.taps - 1)
            input, rest = fldmod(first * s.stride + tap * s.dilation - s.padding, s.spacing)
            # Leaving out the taps that read only padding keeps a plane near the input's size.
            is_used = input < s.inputs && input + step * (length(phase.outputs) - 1) >= 0
            rest == 0 && is_used && push!(phase.taps, (; tap, input))
        end
        return phase
    end
    read = Int[tap.input for phase in outputs for tap in phase.taps]
    lowest, highest = isempty(read) ? (0, 0) : fld.(extrema(read), step)
    pitch = length(outputs[1].outputs) + highest - lowest
    return PlaneAxis(s.inputs, step, unique!(mod.(read, step)), lowest, pitch, outputs)
end

"The planes of some images. `strides` are those of the three axes, and then of the images."
struct Planes
    axes::Vector{PlaneAxis}
    images::Int
    strides::Vector{Int}
    "The elements from one plane to the next."
    size::Int
end

"With `images_first`, a vector holds one pixel of several images, which suits tiny ones."
function Planes(axes::Vector{PlaneAxis}, images::Int, images_first::Bool, lanes::Int)
    pitches = Int[axis.pitch for axis in axes]
    strides = dense_strides(Int[pitches; images])
    images_first && (strides = Int[strides[1:3] .* images; 1])
    # A vector may reach past the last place. An odd number of vectors spreads over the cache's
    # sets.
    return Planes(axes, images, strides, (cld(prod(pitches) * images, lanes) + 1 | 1) * lanes)
end

phase_counts(p::Planes)::Vector{Int} = Int[length(axis.phases) for axis in p.axes]

"The elements that all phases of one channel take."
channel_size(p::Planes)::Int = p.size * prod(phase_counts(p))

"Every choice of one item from each of three lists. The first list's changes fastest."
function choices(lists::Vector{Vector{T}})::Vector{Vector{T}} where {T}
    return Vector{T}[T[a, b, c] for c in lists[3] for b in lists[2] for a in lists[1]]
end

"A window of `counts` places at the start of each of `channels` planes, `apart` elements apart."
function plane_view(p::Planes, type::DataType, counts::Vector{Int}, channels::Int, apart::Int)::View
    return View(Address(SCRATCH, 0), type, Int[counts; p.images; channels], Int[p.strides; apart])
end

"The copies that fill the planes from `x`, whose axes are three of space, images and channels."
function filling_transfers(p::Planes, x::View)::Vector{Transfer}
    transfers = Transfer[]
    for (number, phases) in enumerate(choices(Vector{Int}[axis.phases for axis in p.axes]))
        start, from, dims = (number - 1) * p.size, Int[], Int[]
        for (a, (; inputs, step, lowest, pitch), stride) in zip(phases, p.axes, p.strides)
            places = max(0, -lowest):min(pitch - 1, fld(inputs - 1 - a, step) - lowest)
            start += first(places) * stride
            push!(from, a + step * (first(places) + lowest), step)
            push!(dims, length(places))
        end
        0 in dims && continue
        planes = plane_view(p, x.type, dims, size(x, 5), channel_size(p))
        push!(transfers, Transfer(moved(planes, start), window(x, from, planes.dims)))
    end
    return transfers
end

"How far from an output's place in the first plane the `taps` of the three axes read."
function tap_offset(p::Planes, taps::Vector{Tap})::Int
    offset, plane = 0, p.size
    for (axis, (; input), stride) in zip(p.axes, taps, p.strides)
        shift, phase = fldmod(input, axis.step)
        offset += (shift - axis.lowest) * stride + (findfirst(==(phase), axis.phases) - 1) * plane
        plane *= length(axis.phases)
    end
    return offset
end

"The starts of the fewest vectors that cover a window of `counts` places. None overlaps another."
function cover(p::Planes, counts::Vector{Int}, lanes::Int)::Vector{Int}
    places = plane_view(p, Float32, counts, 1, 0)
    order = sortperm(p.strides)
    (; dims, from) = Walk(permuted(places, order), permuted(places, order))
    # A first axis that isn't contiguous is one of single places.
    from[1] == 1 || (pushfirst!(dims, 1); pushfirst!(from, 1))
    starts, next = Int[], 0
    for run in 0:(prod(dims) ÷ dims[1] - 1)
        start = walk_offset(dims, from, run * dims[1])
        for place in max(start, next):lanes:(start + dims[1] - 1)
            push!(starts, place)
            next = place + lanes
        end
    end
    return starts
end
