# Gradients by Enzyme. Each recorded gradient is printed as StableHLO (here), differentiated in a
# child process (`child.jl`) unless its result is on disk (`cache.jl`), and parsed back into the
# graph. `toolchain.jl` finds or installs Enzyme.

"The module that asks Enzyme for one objective's gradient. Gradients inside it are derived first."
function enzyme_request(objective::IR.Objective)::String
    body, graph = objective.body, IR.Graph()
    flat = IR.Objective(IR.Body(body.parameters, differentiate(body.results)), objective.active)
    parameters = Node[IR.input(graph, x.type, x.dims) for x in body.parameters]
    return IR.stablehlo(IR.Body(parameters, IR.gradient_call(flat, parameters)))
end

const Derivatives = IdDict{IR.Objective, IR.Body}

function derive(objectives::Vector{IR.Objective})::Derivatives
    texts = derived_modules(String[enzyme_request(objective) for objective in objectives])
    return Derivatives(zip(objectives, map(IR.parse_stablehlo, texts)))
end

"""
Replace every recorded gradient by Enzyme's derivative. A derivative repeats the forward pass that
it needs, and that merges with the one already in the graph.
"""
function differentiate(roots::Vector{Node})::Vector{Node}
    objectives = IR.Objective[node.value for node in IR.reachable(roots) if node.op === :gradient]
    derivatives = (isempty(objectives) ? Derivatives() : apart(derive, objectives))::Derivatives
    return IR.rewrite(roots) do node, _
        node.op === :gradient && return IR.tuple_of(IR.inline(derivatives[node.value], node.args))
        node.op === :loop && return differentiate_inside(node)
        return node.op in (:variable, :stop) ? node.args[1] : node
    end
end

"A loop with the gradients in its body derived."
function differentiate_inside(node::Node)::Node
    loop = node.value::IR.Loop
    results = differentiate(loop.body.results)
    results == loop.body.results && return node
    return IR.loop_node(IR.with_results(loop, results), node.args)
end

differentiate(program::Program)::Program = IR.with_roots(program, differentiate(IR.roots(program)))
