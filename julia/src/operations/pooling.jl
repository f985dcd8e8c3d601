# Max pooling. Each column of the argument is one plane of pixels.
#
# `window_maximum` has two results: each window's largest pixel, and that pixel's position in the
# whole argument, from 0. The first of equal pixels wins, and so does the last NaN, as in torch. For
# each of three axes, the attributes are the plane's size, the window's, the result's, the stride,
# the dilation and the padding in front.
#
# Enzyme would take the gradient through the decomposition. So a front end finds the positions with
# no gradient, and gathers at them. The gradient is then a scatter, and
# `engine/planning/patterns.jl` gives both their kernels.

pooled_slides(node::Node)::Vector{Slide} = Slide[
    Slide(node.attrs[(6i - 5):(6i)]..., 1)
    for i in 1:3
]

"The most taps in all the windows of a plane."
const MOST_POOLED = 2^26

function window_maximum_shape(node::Node)::Vector{ArrayType}
    x, slides = node.args[1], pooled_slides(node)
    check_slides(node, slides)
    fits = length(x.dims) <= 2 && prod(s -> float(s.inputs), slides) == size(x, 1) <= MOST_POOLED
    @require node fits "can't read $x as planes of size $(Tuple(s.inputs for s in slides))"
    is_small = prod(s -> float(s.taps) * s.outputs, slides) <= MOST_POOLED
    @require node is_small "takes at most $MOST_POOLED pixels in all the windows of a plane"
    is_filled = all(s -> all(o -> any(t -> input_at(s, o, t) > 0, 1:s.taps), 1:s.outputs), slides)
    @require node is_filled "has a window that holds only padding"
    dims = [prod(s -> s.outputs, slides), size(x, 2)]
    return ArrayType[(common_type(node), dims), (Int64, dims)]
end

"""
The pixels of each window as a column, from 0. One in the padding repeats a neighbour in the image.
"""
function window_pixels(slides::Vector{Slide})::Matrix{Int32}
    pixels, size = zeros(Int32, 1, 1), 1
    for s in slides
        along = Int[input_at(s, o, t) for t in 1:s.taps, o in 1:s.outputs]
        for window in eachcol(along), t in eachindex(window)
            window[t] > 0 || (window[t] = t > 1 ? window[t - 1] : window[findfirst(>(0), window)])
        end
        pixels = kron(ones(Int32, Base.size(along)), pixels) .+
            kron(Int32.((along .- 1) .* size), ones(Int32, Base.size(pixels)))
        size *= s.inputs
    end
    return pixels
end

function window_maximum_reference(node::Node, x::Array)::Vector{Any}
    slides, planes = pooled_slides(node), reshape(x, node.attrs[1:6:end]..., :)
    outputs = CartesianIndices(Tuple(Int[s.outputs for s in slides]))
    taps = CartesianIndices(Tuple(Int[s.taps for s in slides]))
    positions = map(Iterators.product(outputs, axes(planes, 4))) do (o, plane)
        places = [ntuple(axis -> input_at(slides[axis], o[axis], t[axis]), 3) for t in taps]
        inside = Int[LinearIndices(planes)[place..., plane] for place in places if !(0 in place)]
        return foldl((best, i) -> x[best] < x[i] || isnan(x[i]) ? i : best, inside)
    end
    return Any[x[vec(positions)], positions .- 1]
end

function decompose_window_maximum(node::Node)::Node
    x, windows = node.args[1], Matrix{Int64}(window_pixels(pooled_slides(node)))
    (taps, outputs), planes = size(windows), size(x, 2)
    pixels = constant(x.graph, reshape(windows, 1, taps, outputs))
    values = IR.gather(IR.transposed(IR.stop_gradient(x)), IR.reshape_to(pixels, [length(windows)]))
    values = IR.reshape_to(values, [planes, taps, outputs])
    largest = IR.reduce_along(:maximum, values, [2])
    # A window's pixels are in order, so the last NaN has the largest of these, and then the first
    # hit.
    none = constant(x.graph, Int64, -size(x, 1))
    hits = IR.select(apply(:equal, values, largest), apply(:negate, pixels), none)
    best = IR.reduce_along(:maximum, IR.select(apply(:unequal, values, values), pixels, hits), [2])
    place = IR.select(apply(:less, best, 0), apply(:negate, best), best)
    positions = apply(:add, place, apply(:multiply, IR.iota(x.graph, [planes]), size(x, 1)))
    positions = IR.transposed(IR.reshape_to(positions, [planes, outputs]))
    picked = IR.gather(
        IR.reshape_to(x, [1, length(x)]),
        IR.reshape_to(positions, [length(positions)]),
    )
    return IR.tuple_of(Node[IR.reshape_to(picked, positions.dims), positions])
end

function lower_window_maximum(l::Lowering, node::Node)::Vector{View}
    values, positions = (temporary(l, result...) for result in node.results)
    x, windows = dense_view_of(l, node.args[1]), window_pixels(pooled_slides(node))
    emit!(l, Engine.window_maximum_instruction(values, positions, x, windows, l.width), node)
    return [values, positions]
end

function example_pooling(x::Function)::Node
    attrs = [5, 3, 3, 2, 1, 1, 4, 2, 2, 1, 2, 0, 1, 1, 1, 1, 1, 0]
    return add(draft(:window_maximum, [x(20, 19)]; attrs))
end

define(
    :window_maximum;
    arity = 1:1,
    attributes = 18:18,
    types = IR.FLOATS,
    shape = window_maximum_shape,
    reference = window_maximum_reference,
    decomposition = decompose_window_maximum,
    kernel = lower_window_maximum,
    examples = [example_pooling],
)

# `unpool` adds each column of its second argument to a column of `attrs[1]` zeros, at the positions
# in its first. A position outside that column changes nothing.

function unpool_shape(node::Node)::ArrayType
    positions, values = node.args
    fits = array_type(positions) == (Int64, values.dims) && length(values.dims) <= 2
    @require node fits "needs a matrix of values and an Int64 for each, not $positions"
    return common_type(node, Node[values]), [node.attrs[1], size(values, 2)]
end

function decompose_unpool(node::Node)::Node
    (positions, values), pixels = node.args, node.attrs[1]
    starts = apply(:multiply, IR.iota(node.graph, [1, size(node, 2)]), pixels)
    is_below = apply(:less, positions, apply(:add, starts, pixels))
    is_inside = apply(:and, apply(:less_equal, starts, positions), is_below)
    kept = IR.select(is_inside, values, constant(node.graph, node.type, 0))
    zeros = constant(node.graph, node.type, 0, [1, length(node)])
    ids = IR.reshape_to(positions, [length(values)])
    sums = IR.scatter(:scatter_add, zeros, ids, IR.reshape_to(kept, [1, length(values)]))
    return IR.reshape_to(sums, node.dims)
end

lower_unpool(l::Lowering, node::Node)::View = computed!(l, node) do result
    return Engine.unpool_instruction(result, (dense_view_of(l, arg) for arg in node.args)...)
end

define(
    :unpool;
    arity = 2:2,
    attributes = 1:1,
    types = IR.FLOATS,
    shape = unpool_shape,
    decomposition = decompose_unpool,
    kernel = lower_unpool,
    examples = [x -> add(draft(:unpool, [x(Int64, 5, 2), x(5, 2)]; attrs = [3]))],
)
