# Convolution, as deep learning means it: a correlation, with no flip of the taps.
#
#     (X, Y, Z, inputs, groups, images) ⋆ (taps…, inputs, outputs, groups)
#         → (X′, Y′, Z′, outputs, groups, images)
#
# For each axis of space, the attributes are the result's size, the stride, the dilation, the
# padding in front, and the spacing of the input's elements (`Engine.Slide`). Like a matrix
# product's, both gradients are this same operation on permuted arguments.

using ..Engine: Slide

"The most that a size or a setting of a window may be, so that no product of two overflows."
const MOST_SLIDE = 2^24

function slides_of(node::Node)::Vector{Slide}
    x, w = node.args
    return Slide[Slide(size(x, i), size(w, i), node.attrs[(5i - 4):(5i)]...) for i in 1:3]
end

function check_slides(node::Node, slides::Vector{Slide})::Nothing
    for (axis, s) in enumerate(slides)
        counts = [s.inputs, s.taps, s.outputs, s.stride, s.dilation, s.spacing]
        fits = all(in(1:MOST_SLIDE), counts) && -MOST_SLIDE <= s.padding <= MOST_SLIDE
        @require node fits "can't take the window along axis $axis: $s"
    end
    return nothing
end

function convolution_shape(node::Node)::ArrayType
    x, w = node.args
    rank = max(length(x.dims), length(w.dims))
    if size(x, 4) != size(w, 4) || size(x, 5) != size(w, 6) || rank > 6
        throw(DimensionMismatch("cannot convolve sizes $(Tuple(x.dims)) and $(Tuple(w.dims))"))
    end
    check_slides(node, slides_of(node))
    return common_type(node), Int[node.attrs[1:5:end]; size(w, 5); size(x, 5); size(x, 6)]
end

"The input, from 1, that an output and a tap read, or 0 if they meet padding."
function input_at(s::Slide, output::Int, tap::Int)::Int
    place, rest = fldmod((output - 1) * s.stride + (tap - 1) * s.dilation - s.padding, s.spacing)
    return rest == 0 && 0 <= place < s.inputs ? place + 1 : 0
end

function convolution_reference(node::Node, x::Array, w::Array)::Array
    y = zeros(node.type, Tuple(at_rank(node.dims, 6)))
    return convolve_plainly!(y, with_rank(x, 6), with_rank(w, 6), slides_of(node))
end

function convolve_plainly!(y::Array, x::Array, w::Array, slides::Vector{Slide})::Array
    for o in CartesianIndices(y), t in CartesianIndices(axes(w)[1:4])
        i, j, k = ntuple(axis -> input_at(slides[axis], o[axis], t[axis]), 3)
        i * j * k == 0 || (y[o] += x[i, j, k, t[4], o[5], o[6]] * w[t, o[4], o[5]])
    end
    return y
end

"The padding behind the input that makes a window end exactly there."
function padding_behind(s::Slide)::Int
    reach = (s.outputs - 1) * s.stride + (s.taps - 1) * s.dilation
    return reach - (s.inputs - 1) * s.spacing - s.padding
end

function print_convolution(p::Printer, node::Node)::Tensor
    slides, groups = slides_of(node), size(node, 5)
    is_trivial(s::Slide) = s.inputs == s.taps == s.outputs == 1 && s.padding == 0
    rank = something(findlast(!is_trivial, slides), 1)
    x, w, y = (at_rank(array.dims, 6) for array in (node.args[1], node.args[2], node))
    args = Tensor[
        reshaped(p, p.values[node.args[1]], Int[x[1:rank]; x[4] * groups; x[6]]),
        reshaped(p, p.values[node.args[2]], Int[w[1:rank]; w[4]; w[5] * groups]),
    ]
    listed(f::Function) = join(String[string(f(s)) for s in slides[rank:-1:1]], ", ")
    axes, precision = join(0:(rank - 1), ", "), IR.PRECISION_CONFIGS[p.options.precision]
    text = "stablehlo.convolution($(names_of(args))) " *
        "dim_numbers = [b, f, $axes]x[o, i, $axes]->[b, f, $axes], " *
        "window = {stride = [$(listed(s -> s.stride))], " *
        "pad = [$(listed(s -> [s.padding, padding_behind(s)]))], " *
        "lhs_dilate = [$(listed(s -> s.spacing))], rhs_dilate = [$(listed(s -> s.dilation))]} " *
        "{batch_group_count = 1 : i64, feature_group_count = $groups : i64$precision}"
    return emit(p, text, args, node.type, Int[y[1:rank]; y[4] * groups; y[6]])
end

"Whether vectors are better filled along the taps than along the outputs."
function has_long_taps(slides::Vector{Slide})::Bool
    return all(s -> s.spacing == 1, slides) &&
        prod(s -> s.taps, slides) > prod(s -> s.outputs, slides)
end

"""
The summed axis is a batch, which threads share in slices. The results are stored in the order of a
layer's weights.
"""
function lower_correlation(l::Lowering, node::Node, x::View, w::View)::View
    dims, terms = at_rank(node.dims, 6)[[1, 2, 3, 6, 4, 5]], length(w) ÷ (size(w, 5) * size(w, 6))
    slices = something(findlast(n -> size(x, 4) % n == 0 && terms ÷ n >= 256, 1:8), 1)
    slices > 2 && slices % 2 == 1 && iseven(size(x, 4)) && (slices = 2)
    result = parts = temporary(l, node.type, Int[dims; slices])
    emit!(l, Engine.correlation_instruction(parts, x, w, slides_of(node), l.width), node)
    if slices > 1
        result = temporary(l, node.type, dims)
        emit!(l, Engine.reduce_instruction(:sum, result, [parts], l.width), node)
    end
    view = Engine.permuted(Engine.reshaped(result, dims), [1, 2, 3, 5, 6, 4])
    return Engine.expanded(view, node.dims)
end

function lower_convolution(l::Lowering, node::Node)::View
    x, w = view_of(l, node.args[1]), view_of(l, node.args[2])
    has_long_taps(slides_of(node)) && return lower_correlation(l, node, x, w)
    return computed!(
        y -> Engine.convolution_instruction(y, x, w, slides_of(node), l.width),
        l,
        node,
    )
end

const NO_SLIDE = [1, 1, 1, 0, 1]

define(
    :convolution;
    arity = 2:2,
    attributes = 15:15,
    types = IR.FLOATS,
    shape = convolution_shape,
    reference = convolution_reference,
    stablehlo = print_convolution,
    kernel = lower_convolution,
    costly = true,
    examples = [
        x -> IR.convolution(
            x(7, 6, 1, 2, 1, 2),
            x(3, 2, 1, 2, 4),
            [4, 2, 1, 1, 1, 4, 1, 2, 0, 1, NO_SLIDE...],
        ),
        x -> IR.convolution(
            x(5, 1, 1, 1, 2, 3),
            x(3, 1, 1, 1, 3, 2),
            [9, 1, 1, 1, 2, NO_SLIDE..., NO_SLIDE...],
        ),
        x -> IR.convolution(
            x(9, 1, 1, 3, 2, 2),
            x(5, 1, 1, 3, 2, 2),
            [3, 1, 2, 1, 1, NO_SLIDE..., NO_SLIDE...],
        ),
    ],
)
