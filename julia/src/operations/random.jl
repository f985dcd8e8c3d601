# Random draws for Python's graphs, as composites of the tracer's own generator (`trace/random.jl`).

"The node that tracing `f()` in the graph of `node` gives. The tracer's checks are dropped."
function traced_node(@nospecialize(f), node::Node)::Node
    return Tracer.tracing(() -> Tracer.node_of(f()), node.graph)
end

# 64 random bits for each element. The argument is a seed and a count of draws, and the attribute is
# the number of draws since that count.

function bits_shape(node::Node)::ArrayType
    key = node.args[1]
    @require node array_type(key) == (Int64, [2]) "needs two Int64s as its key, not $key"
    return Int64, node.dims
end

function decompose_bits(node::Node)::Node
    bits = traced_node(node) do
        rng = Tracer.CounterRNG(Tracer.traced(node.args[1], [2]), node.attrs[1])
        return Tracer.random_bits(rng, (length(node),))
    end
    return IR.reshape_to(bits, node.dims)
end

function bits_reference(node::Node, words::Array)::Array
    return Tracer.random_bits(Tracer.CounterRNG(copy(words), node.attrs[1]), (length(node),))
end

define(
    :bits;
    arity = 1:1,
    attributes = 1:1,
    types = [Int64],
    shape = bits_shape,
    reference = bits_reference,
    decomposition = decompose_bits,
    inline = true,
    examples = [x -> add(draft(:bits, [x(2)]; dims = [5, 3], attrs = [4]))],
)

# A float for each element of `bits`: from [0, 1), or from the standard normal distribution.

function draw_shape(node::Node)::ArrayType
    bits = node.args[1]
    fits = bits.type === Int64 && IR.is_float(node)
    @require node fits "makes floats of Int64s, not $(node.type) of $(bits.type)"
    return node.type, bits.dims
end

function decompose_draw(@nospecialize(transform), node::Node)::Node
    return traced_node(() -> transform(node.type, Tracer.number(node.args[1])), node)
end

for (op, transform) in (:uniform => Tracer.uniform, :normal => Tracer.normal)
    define(
        op;
        arity = 1:1,
        types = IR.FLOATS,
        shape = draw_shape,
        reference = (node, bits) -> transform.(node.type, bits),
        decomposition = node -> decompose_draw(transform, node),
        inline = true,
        examples = [x -> add(draft(op, [apply(:mix, x(Int64, 19), 0)]; x().type))],
    )
end
