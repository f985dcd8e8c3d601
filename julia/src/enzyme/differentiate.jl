"The module that asks Enzyme for one objective's gradient. Gradients inside it are derived first."
function enzyme_request(objective::IR.Objective)::String
    body, graph = objective.body, IR.Graph()
    flat = IR.Objective(IR.Body(body.parameters, differentiate(body.results)), objective.active)
    parameters = Node[IR.input(graph, x.type, x.dims) for x in body.parameters]
    return IR.stablehlo(IR.Body(parameters, IR.gradient_call(flat, parameters)))
end

"""
Replace every recorded gradient by Enzyme's derivative. A derivative repeats the forward pass that
it needs, and that merges with the one already in the graph.
"""
function differentiate(roots::Vector{Node})::Vector{Node}
    objectives = IR.Objective[node.value for node in IR.reachable(roots) if node.op === :gradient]
    texts = derived_modules(String[enzyme_request(objective) for objective in objectives])
    derivatives = IdDict{IR.Objective, IR.Body}(zip(objectives, map(IR.parse_stablehlo, texts)))
    inlined = Dict{Node, Vector{Node}}()
    return IR.rewrite(roots) do node, _
        if node.op === :gradient
            inlined[node] = IR.inline(derivatives[node.value], node.args)
        end
        node.op === :result && return inlined[node.args[1]][node.attrs[1]]
        return node.op in (:variable, :stop) ? node.args[1] : node
    end
end

differentiate(program::Program)::Program = IR.with_roots(program, differentiate(IR.roots(program)))
