# Convolution and pooling. Arrays have one to three axes of space, then channels, then images, which
# is Flux's layout, and torch's in memory.

const Sizes = Union{Integer, Tuple{Vararg{Integer}}, AbstractVector{<:Integer}}

"A setting for each of three axes, of which only the first `rank` are in use."
function per_axis(name::String, value::Sizes, rank::Int, least::Int)::Vector{Int}
    sizes = value isa Integer ? fill(Int(value), rank) : collect(Int, value)
    length(sizes) == rank && all(>=(least), sizes) && return Int[sizes; fill(least, 3 - rank)]
    throw(HotLoopError("$name is $value, but needs $rank whole numbers of at least $least."))
end

"For each axis: the number of windows, the stride, the dilation and the padding."
function window_settings(@nospecialize(x), taps::Sizes, stride::Sizes, dilation::Sizes, pad::Sizes)
    rank = ndims(x) - 2
    if !(1 <= rank <= 3)
        needed = "1 to 3 axes of space, then channels and images"
        throw(DimensionMismatch("x has size $(size(x)), but needs $needed"))
    end
    image, taps = per_axis("x", size(x)[1:rank], rank, 1), per_axis("the window", taps, rank, 1)
    stride, dilation = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    pad = per_axis("pad", pad, rank, 0)
    outputs = fld.(image .+ 2 .* pad .- dilation .* (taps .- 1) .- 1, stride) .+ 1
    all(>(0), outputs) ||
        throw(DimensionMismatch("the window is larger than x, of size $(size(x))"))
    return (; rank, image, taps, outputs, stride, dilation, pad)
end

"""
The array of size `dims` that `f(nodes...)` stands for. On ordinary `arrays` it is computed now.
`name` and `settings` tell `f` from other operations.
"""
function by_graph(@nospecialize(f), name::Symbol, settings::Shape, dims::Shape, arrays::Vector{Any})
    if any(is_symbolic, arrays)
        ids = promoted(current_trace(), arrays)
        build(nodes::Vector{Node})::Node = IR.reshape_to(f(nodes...), dims)
        return applied(build, name, Int[settings; dims], length(dims), ids)
    end
    graph, type = IR.Graph(), promote_type(map(eltype, arrays)...)
    inputs = Node[IR.input(graph, type, collect(Int, size(x))) for x in arrays]
    return reshape(only(IR.interpret(IR.Body(inputs, Node[f(inputs...)]), arrays)), dims...)
end

"""
    convolution(x, weight; stride = 1, pad = 0, dilation = 1, groups = 1)

A convolutional layer, as in torch: the taps are not flipped. `x` has size `(width, height,
channels, images)`, or one or three axes of space, and `weight` has `(taps..., channels ÷ groups,
filters)`. Each setting is one number, or one for each axis of space.

    HotLoop.convolution(reshape([1.0, 2, 4], 3, 1, 1), reshape([-1.0, 1], 2, 1, 1))[:]  # [1.0, 2.0]
"""
function convolution(
    x::AbstractArray,
    weight::AbstractArray;
    stride::Sizes = 1,
    pad::Sizes = 0,
    dilation::Sizes = 1,
    groups::Integer = 1,
)
    if ndims(weight) != ndims(x)
        sizes = "weight has size $(size(weight)) and x $(size(x))"
        throw(DimensionMismatch("$sizes, but they need the same number of axes"))
    end
    s = window_settings(x, size(weight)[1:(end - 2)], stride, dilation, pad)
    (channels, images), (inputs, filters) = size(x)[(end - 1):end], size(weight)[(end - 1):end]
    if groups < 1 || inputs * groups != channels || filters % groups != 0
        sizes = "weights of size $(size(weight)) with groups = $groups"
        throw(DimensionMismatch("x has $channels channels, which don't fit $sizes"))
    end
    attrs = Int[n for i in 1:3 for n in (s.outputs[i], s.stride[i], s.dilation[i], s.pad[i], 1)]
    dims = Int[s.outputs[1:(s.rank)]; filters; images]
    return by_graph(:convolution, Int[attrs; groups], dims, Any[float.(x), weight]) do x, w
        x = IR.reshape_to(x, Int[s.image; inputs; groups; images])
        w = IR.reshape_to(w, Int[s.taps; inputs; filters ÷ groups; groups])
        return IR.convolution(x, w, attrs)
    end
end

"""
    max_pool(x, window; stride = window, pad = 0, dilation = 1)

The largest element of each window, in an array like [`convolution`](@ref)'s. The gradient goes to
the first of equal ones.

    HotLoop.max_pool(reshape([1.0, 3, 4, 2], 4, 1, 1), 2)[:]  # [3.0, 4.0]
"""
function max_pool(x::AbstractArray, window::Sizes; stride = window, pad = 0, dilation = 1)
    s = window_settings(x, window, stride, dilation, pad)
    if any(2 .* s.pad .> s.taps)
        throw(HotLoopError("pad is $pad, but it may be at most half of the window, $window."))
    end
    settings = [s.image, s.taps, s.outputs, s.stride, s.dilation, s.pad]
    attrs = Int[each[axis] for axis in 1:3 for each in settings]
    dims = Int[s.outputs[1:(s.rank)]; size(x)[(end - 1):end]...]
    return by_graph(:max_pool, attrs, dims, Any[float.(x)]) do x
        planes = IR.reshape_to(IR.stop_gradient(x), [prod(s.image), length(x) ÷ prod(s.image)])
        positions = IR.result(IR.add(IR.draft(:window_maximum, [planes]; attrs)), 2)
        ids = IR.reshape_to(positions, [length(positions)])
        return IR.gather(IR.reshape_to(x, [1, length(x)]), ids)
    end
end

"""
    mean_pool(x, window; stride = window, pad = 0)

The mean of each window, in an array like [`convolution`](@ref)'s. Padding counts as zeros.

    HotLoop.mean_pool(reshape([1.0, 3, 4, 2], 4, 1, 1), 2)[:]  # [2.0, 3.0]
"""
function mean_pool(x::AbstractArray, window::Sizes; stride = window, pad = 0)
    s = window_settings(x, window, stride, 1, pad)
    weight = ones(Float32, s.taps[1:(s.rank)]..., 1, 1)
    sums = convolution(reshape(x, size(x)[1:(s.rank)]..., 1, :), weight; stride, pad)
    return reshape(sums, size(sums)[1:(s.rank)]..., size(x)[(end - 1):end]...) ./ prod(s.taps)
end
