# The reference interpreter: slow, plain Julia that the tests compare the back ends with.

"""
    interpret(body, arrays) -> arrays

The results of `body` when its parameters hold `arrays`, each node computed by its operation's
`reference`.
"""
function interpret(body::Body, @nospecialize(arrays))::Vector{Any}
    values = Dict{Node, Any}(zip(body.parameters, map(as_value_of, body.parameters, arrays)))
    for node in reachable(body.results)
        haskey(values, node) && continue
        reference = something(operation(node).reference, interpret_decomposition)
        values[node] = as_value_of(node, reference(node, Any[values[arg] for arg in node.args]...))
    end
    return Any[values[x] for x in body.results]
end

"`value` with the element type and shape of `node`, or of each of its results."
function as_value_of(node::Node, @nospecialize(value))::Array
    shaped(x, (type, dims)) = reshape(convert(Vector{type}, vec(collect(x))), dims...)
    is_tuple(node) || return shaped(value, array_type(node))
    return Any[shaped(x, type) for (x, type) in zip(value, node.results)]
end

"A composite's value by its decomposition."
function interpret_decomposition(node::Node, @nospecialize(arrays...))
    graph = Graph()
    parameters = Node[input(graph, x.type, x.dims) for x in node.args]
    value = operation(node).decomposition(rebuild(graph, node, parameters))::Node
    results = interpret(Body(parameters, is_tuple(value) ? results_of(value) : Node[value]), arrays)
    return is_tuple(value) ? results : only(results)
end
