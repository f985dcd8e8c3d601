# Operations that rearrange a whole array. On the engine, all but `concatenate` are strided views.

function broadcast_to_shape(node::Node)::ArrayType
    IR.check_broadcast(node.args[1], node.dims)
    return node.args[1].type, node.dims
end

define(
    :broadcast;
    arity = 1:1,
    shape = broadcast_to_shape,
    build = node -> IR.broadcast_to(node.args[1], node.dims),
    reference = (node, x) -> broadcast((value, _) -> value, x, falses(node.dims...)),
    stablehlo = (p, node) -> IR.expanded(p, node.args[1], node.dims),
    view = (l, node) -> Engine.expanded(view_of(l, node.args[1]), node.dims),
    examples = [x -> IR.broadcast_to(x(1, 3), [4, 3, 2]), x -> IR.broadcast_to(x(), [5])],
)

function reshape_shape(node::Node)::ArrayType
    IR.check_reshape(node.args[1], node.dims)
    return node.args[1].type, node.dims
end

function lower_reshape(l::Lowering, node::Node)::View
    view = Engine.restrided(view_of(l, node.args[1]), node.dims)
    return view === nothing ? Engine.reshaped(dense_view_of(l, node.args[1]), node.dims) : view
end

define(
    :reshape;
    arity = 1:1,
    shape = reshape_shape,
    build = node -> IR.reshape_to(node.args[1], node.dims),
    reference = (_, x) -> x,
    # Whatever reads a tensor reshapes it as it needs.
    stablehlo = (p, node) -> p.values[node.args[1]],
    view = lower_reshape,
    examples = [
        x -> IR.reshape_to(IR.transposed(x(4, 3)), [2, 6]),
        x -> IR.reshape_to(IR.transposed(x(4, 3)), [3, 1, 4]),
    ],
)

# Axis `i` of the result is axis `attrs[i]` of the argument. Further axes stay where they are.

"A permutation's attributes, extended to all the axes of its argument."
function full_order(node::Node)::Vector{Int}
    return Int[node.attrs; (length(node.attrs) + 1):length(node.args[1].dims)]
end

function permute_shape(node::Node)::ArrayType
    @require node isperm(node.attrs) "needs a permutation, not $(node.attrs)"
    return node.args[1].type, Int[size(node.args[1], axis) for axis in full_order(node)]
end

"Transpose a matrix by way of three axes. XLA would fold a plain transpose into the product."
function print_copied_transpose(p::Printer, node::Node)::Tensor
    depth, half = size(node, 1), size(node, 2) ÷ 2
    x = reshaped(p, p.values[node.args[1]], [half, 2, depth])
    x = emit(p, "stablehlo.transpose $(x.name), dims = [1, 2, 0]", [x], x.type, [depth, half, 2])
    return reshaped(p, x, node.dims)
end

function print_permute(p::Printer, node::Node)::Tensor
    node in p.copied && return print_copied_transpose(p, node)
    order = full_order(node)
    x, rank = ranked(p, node.args[1], length(order)), length(order)
    text = "stablehlo.transpose $(x.name), dims = [$(row_major(order, rank))]"
    return emit(p, text, [x], node.type, at_rank(node.dims, rank))
end

define(
    :permute;
    arity = 1:1,
    attributes = 0:IR.MAX_RANK,
    shape = permute_shape,
    build = node -> IR.permute(node.args[1], node.attrs),
    reference = (node, x) -> permutedims(with_rank(x, length(full_order(node))), full_order(node)),
    stablehlo = print_permute,
    view = (l, node) -> Engine.permuted(view_of(l, node.args[1]), node.attrs),
    examples = [x -> IR.permute(x(2, 3, 4), [3, 1, 2]), x -> IR.transposed(x(5, 3, 2))],
)

# Its arguments end to end, along the axis `attrs[1]`.

function concatenate_shape(node::Node)::ArrayType
    check_axes(node, node.attrs)
    parts, axis = node.args, node.attrs[1]
    dims = at_rank(parts[1].dims, max(axis, maximum(part -> length(part.dims), parts)))
    if any(size(part, i) != dims[i] for part in parts for i in eachindex(dims) if i != axis)
        shapes = join((Tuple(part.dims) for part in parts), " and ")
        throw(DimensionMismatch("cannot join sizes $shapes along dimension $axis"))
    end
    # The sum is taken in more bits, so that too large a result is refused and can't wrap around.
    dims[axis] = min(sum(part -> Int128(size(part, axis)), parts), typemax(Int))
    return common_type(node), dims
end

function print_concatenate(p::Printer, node::Node)::Tensor
    rank = length(node.dims)
    parts = Tensor[ranked(p, arg, rank) for arg in node.args]
    text = "stablehlo.concatenate $(names_of(parts)), dim = $(rank - node.attrs[1])"
    return emit(p, text, parts, node.type, node.dims)
end

function lower_concatenate(l::Lowering, node::Node)::View
    for (part, window) in zip(node.args, Engine.part_windows(l, node))
        source = IR.unreshaped(part)
        haskey(l.joins, source) && continue
        # A reshape may itself need a copy, which this one can stand in for.
        target = Engine.restrided(window, source.dims)
        target === nothing && ((target, source) = (window, part))
        emit_copy!(l, target, view_of(l, source), node)
    end
    return l.views[node]
end

define(
    :concatenate;
    arity = at_least(1),
    attributes = 1:1,
    shape = concatenate_shape,
    build = node -> IR.concatenate(node.args, node.attrs[1]),
    reference = (node, parts...) -> cat(parts...; dims = node.attrs[1]),
    stablehlo = print_concatenate,
    kernel = lower_concatenate,
    examples = [
        x -> IR.concatenate([x(2, 3), x(1, 3), x(4, 3)], 1),
        x -> IR.concatenate([x(3), x(3)], 2),
    ],
)
