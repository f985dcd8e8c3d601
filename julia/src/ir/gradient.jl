# A gradient is recorded here, and derived by Enzyme.

"A function in a graph of its own."
struct Body
    parameters::Vector{Node}
    results::Vector{Node}
end

"The value of a `:gradient` node: a scalar function, to be derived in its first `active` parameters."
struct Objective
    body::Body
    active::Int
end

"The results of `body` on `args`, built in the arguments' graph."
function inline(body::Body, args::Vector{Node})::Vector{Node}
    return substitute(args[1].graph, body.results, Dict{Node, Node}(zip(body.parameters, args)))
end

"`x`, marked as something to differentiate by."
variable(x::Node)::Node = intern(x.graph, :variable, Node[x], x.type, x.dims, serial(x.graph))

"`x`, as a constant to every gradient."
stop_gradient(x::Node)::Node = is_float(x) ? intern(x.graph, :stop, Node[x], x.type, x.dims) : x

"The nodes on a differentiable path from `variables` to `loss`, arguments first."
function active_path(loss::Node, variables::Vector{Node})::Vector{Node}
    nodes, active = reachable(Node[loss]), Set{Node}(variables)
    for node in nodes
        passes = is_float(node) && !(node.op in (:stop, :floor, :round))
        passes && any(in(active), node.args) && push!(active, node)
    end
    needed = Set{Node}([loss])
    for node in Iterators.reverse(nodes)
        node in needed && node in active && !(node in variables) && union!(needed, node.args)
    end
    return filter!(node -> node in needed && node in active, nodes)
end

"""
The gradient of a scalar in each of `variables`.

Only the differentiable path goes into the objective. Masks, ids and stopped values are its constant
parameters, so Enzyme sees few kinds of operation, and one cached derivative serves all their values.
"""
function gradients(loss::Node, variables::Vector{Node})::Vector{Node}
    graph, inner, path = loss.graph, Graph(), active_path(loss, variables)
    reached = filter(in(Set(path)), variables)
    result = Dict{Node, Node}(x => constant(graph, x.type, 0, x.dims) for x in variables)
    isempty(reached) && return Node[result[x] for x in variables]

    args = copy(reached)
    copies = Dict{Node, Node}(x => input(inner, x.type, x.dims) for x in reached)
    for node in path
        haskey(copies, node) && continue
        if node.op === :scatter
            # Enzyme would credit every write to a repeated id, though only one of them lasts.
            throw(HotLoopError("`scatter` can't be differentiated. Use `scatter_add`."))
        end
        for arg in node.args
            haskey(copies, arg) && continue
            push!(args, arg)
            copies[arg] = input(inner, arg.type, arg.dims)
        end
        inside = Node[copies[arg] for arg in node.args]
        copies[node] = node.op === :variable ? inside[1] : rebuild(inner, node, inside)
    end
    objective = Objective(
        Body(Node[copies[arg] for arg in args], Node[copies[loss]]),
        length(reached),
    )
    merge!(result, Dict{Node, Node}(zip(reached, gradient_call(objective, args))))
    return Node[result[x] for x in variables]
end

function gradient_call(objective::Objective, args::Vector{Node})::Vector{Node}
    graph = args[1].graph
    call = intern(graph, :gradient, args, args[1].type, Int[], serial(graph), objective)
    return Node[
        intern(graph, :result, Node[call], args[i].type, args[i].dims, [i])
        for i in 1:objective.active
    ]
end
