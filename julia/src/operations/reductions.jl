# Reductions along the axes in `attrs`, which keep size 1.

function reduction_shape(node::Node)::ArrayType
    check_axes(node, node.attrs)
    dims = Int[axis in node.attrs ? 1 : n for (axis, n) in enumerate(node.args[1].dims)]
    return common_type(node), dims
end

neutral(node::Node)::Real = IR.neutral(node.op, node.type)

function print_reduction(p::Printer, node::Node)::Tensor
    rank = length(node.args[1].dims)
    x, start = ranked(p, node.args[1], rank), scalar(p, neutral(node))
    text = "stablehlo.reduce($(x.name) init: $(start.name)) applies $(IR.REDUCTIONS[node.op]) " *
        "across dimensions = [$(row_major(node.attrs, rank))]"
    return emit(p, text, [x, start], node.type, deleteat!(copy(x.dims), node.attrs))
end

lower_reduction(l::Lowering, node::Node)::View = computed!(l, node) do result
    sources = View[dense_view_of(l, arg) for arg in node.args]
    return Engine.reduce_instruction(node.op, result, sources, l.width)
end

for (op, combine) in (:sum => +, :prod => *, :maximum => max, :minimum => min)
    define(
        op;
        arity = 1:1,
        attributes = 0:IR.MAX_RANK,
        types = IR.NUMBERS,
        shape = reduction_shape,
        build = node -> IR.reduce_along(node.op, node.args[1], node.attrs),
        reference = (node, x) -> reduce(combine, x; dims = node.attrs, init = neutral(node)),
        stablehlo = print_reduction,
        kernel = lower_reduction,
        examples = [
            x -> IR.reduce_along(op, x(2, 3, 2), [1, 3]),
            x -> IR.reduce_along(op, x(19, 2, 2), [2, 3]),
        ],
    )
end
