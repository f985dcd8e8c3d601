# `slice` reads a strided window of an array, and `pad` writes one into zeros. Their attributes are
# the window's first index (from 0) and its step, for each axis in turn.

window_starts(node::Node)::Vector{Int} = node.attrs[1:2:end]
window_steps(node::Node)::Vector{Int} = node.attrs[2:2:end]

"Refuse a window of size `inner` unless all of it lies within an array of size `outer`."
function check_window(node::Node, inner::Shape, outer::Shape; backwards::Bool)::Nothing
    @require node iseven(length(node.attrs)) "needs a start and a step for each axis"
    for axis in 1:max(length(inner), length(outer), length(node.attrs) ÷ 2)
        start, step = IR.window_start(node, axis), IR.window_step(node, axis)
        count, size = IR.extent(inner, axis), IR.extent(outer, axis)
        moves = count == 1 || step > 0 || (backwards && step < 0)
        @require node moves "can't have the step $step along axis $axis"
        stop = start + widemul(step, count - 1)
        fits = 0 <= start < size && 0 <= stop < size
        @require node fits "reaches from $start to $stop along axis $axis, outside 0 to $(size - 1)"
    end
    return nothing
end

"The indices, from 1, of a window of size `inner`."
function window_ranges(node::Node, inner::Shape, rank::Int)::Vector{StepRange{Int, Int}}
    return map(1:rank) do axis
        start, step = IR.window_start(node, axis), IR.window_step(node, axis)
        return range(start + 1; step, length = IR.extent(inner, axis))
    end
end

function slice_shape(node::Node)::ArrayType
    check_window(node, node.dims, node.args[1].dims; backwards = true)
    return node.args[1].type, node.dims
end

function print_slice(p::Printer, node::Node)::Tensor
    rank = length(node.args[1].dims)
    x, dims = ranked(p, node.args[1], rank), at_rank(node.dims, rank)
    ranges = window_ranges(node, node.dims, rank)
    bounds = String["$(minimum(r) - 1):$(maximum(r)):$(abs(step(r)))" for r in reverse(ranges)]
    x = emit(p, "stablehlo.slice $(x.name) [$(join(bounds, ", "))]", [x], node.type, dims)
    flipped = findall(r -> step(r) < 0, ranges)
    isempty(flipped) && return x
    text = "stablehlo.reverse $(x.name), dims = [$(row_major(flipped, rank))]"
    return emit(p, text, node.type, dims)
end

define(
    :slice;
    arity = 1:1,
    attributes = 0:(2IR.MAX_RANK),
    shape = slice_shape,
    build = node -> IR.slice(node.args[1], window_starts(node), window_steps(node), node.dims),
    reference = (node, x) -> x[window_ranges(node, node.dims, ndims(x))...],
    stablehlo = print_slice,
    view = (l, node) -> Engine.window(view_of(l, node.args[1]), node.attrs, node.dims),
    examples = [x -> IR.slice(x(7, 5), [1, 4], [2, -2], [3, 3]), x -> IR.slice(x(4, 3), 2, 2, 1)],
)

function pad_shape(node::Node)::ArrayType
    check_window(node, node.args[1].dims, node.dims; backwards = false)
    return node.args[1].type, node.dims
end

function pad_reference(node::Node, x::Array)::Array
    result = zeros(node.type, node.dims...)
    result[window_ranges(node, node.args[1].dims, ndims(result))...] .= x
    return result
end

function print_pad(p::Printer, node::Node)::Tensor
    x, filler = ranked(p, node.args[1], length(node.dims)), scalar(p, zero(node.type))
    low, steps = window_starts(node), window_steps(node)
    high = node.dims .- low .- steps .* (x.dims .- 1) .- 1
    text = "stablehlo.pad $(x.name), $(filler.name), low = [$(backwards(low))], " *
        "high = [$(backwards(high))], interior = [$(backwards(steps .- 1))]"
    return emit(p, text, [x, filler], node.type, node.dims)
end

function lower_pad(l::Lowering, node::Node)::View
    result = temporary(l, node)
    fill = emit_copy!(l, result, Engine.constant_view(l, node.type, Int[], zero(node.type)), node)
    x = view_of(l, node.args[1])
    push!(fill.followers, emit_copy!(l, Engine.window(result, node.attrs, x.dims), x, node))
    return result
end

define(
    :pad;
    arity = 1:1,
    attributes = 0:(2IR.MAX_RANK),
    shape = pad_shape,
    build = node -> IR.pad(node.args[1], window_starts(node), window_steps(node), node.dims),
    reference = pad_reference,
    stablehlo = print_pad,
    kernel = lower_pad,
    examples = [
        x -> IR.pad(x(3, 2), [1, 0], [2, 3], [7, 5]),
        x -> IR.pad(x(4), [0, 2], [1, 1], [4, 3]),
    ],
)
