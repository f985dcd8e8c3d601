# Softmax and its logarithm, along the axis `attrs[1]`. They are composites with no kernel of their
# own, so Enzyme and every back end use their decompositions.

function softmax_shape(node::Node)::ArrayType
    check_axes(node, node.attrs)
    return like_argument(node)
end

"""
The argument less its largest element, so that `exp` can't overflow. The shift changes no gradient.
"""
function shifted_logits(node::Node)::Node
    x = node.args[1]
    return apply(:subtract, x, IR.stop_gradient(IR.reduce_along(:maximum, x, node.attrs)))
end

function decompose_softmax(node::Node)::Node
    weights = apply(:exp, shifted_logits(node))
    return apply(:divide, weights, IR.reduce_along(:sum, weights, node.attrs))
end

function decompose_log_softmax(node::Node)::Node
    shifted = shifted_logits(node)
    total = IR.reduce_along(:sum, apply(:exp, shifted), node.attrs)
    return apply(:subtract, shifted, apply(:log, total))
end

for (op, reference, decomposition) in (
        (:softmax, Tracer.softmax, decompose_softmax),
        (:log_softmax, Tracer.logsoftmax, decompose_log_softmax),
    )
    define(
        op;
        arity = 1:1,
        attributes = 1:1,
        types = IR.FLOATS,
        shape = softmax_shape,
        reference = (node, x) -> reference(x; dims = node.attrs[1]),
        decomposition,
        examples = [x -> add(draft(op, [x(5, 3, 2)]; attrs = [axis])) for axis in (1, 2, 4)],
    )
end
