# Recording a gradient, for Enzyme to derive later.
#
# A node is *active* if a gradient flows through it from the variables. Only active nodes go into
# the function that Enzyme gets. Masks, ids and stopped values are its constant parameters, so
# Enzyme sees few kinds of operation, and one cached derivative serves all their values.

"The value of a `:gradient` node: a scalar function, to differentiate by its first `active` inputs."
struct Objective
    body::Body
    active::Int
end

"`x`, marked as something to differentiate by."
variable(x::Node)::Node = add(draft(:variable, Node[x]; attrs = serial()))

"`x`, as a constant to every gradient."
stop_gradient(x::Node)::Node = is_float(x) ? add(draft(:stop, Node[x])) : x

"The `variables`, and those of `nodes` that are active. `nodes` come arguments first."
function active_nodes(nodes::Vector{Node}, variables::Vector{Node})::Set{Node}
    active, loops = Set{Node}(variables), Dict{Node, Vector{Bool}}()
    for node in nodes
        passes = (is_float(node) || is_tuple(node)) && any(in(active), node.args)
        passes && operation(node).differentiable || continue
        if node.op === :loop
            loops[node] = loop_activity(node.value, Bool[x in active for x in node.args]).results
        elseif node.op === :result && haskey(loops, node.args[1])
            loops[node.args[1]][node.attrs[1]] || continue
        end
        push!(active, node)
    end
    return active
end

"""
Which of a loop's parameters and results are active, given which of its arguments are. A carried
value that one iteration makes active is active in the next, so the analysis repeats until nothing
changes.
"""
function loop_activity(loop::Loop, args::Vector{Bool})
    (; body, carried), parameters = loop, copy(args)
    nodes = reachable(body.results)
    while true
        active = active_nodes(nodes, body.parameters[parameters])
        results = Bool[x in active for x in body.results]
        results[1:carried] .|= parameters[1:carried]
        results[1:carried] == parameters[1:carried] && return (; parameters, results)
        parameters[1:carried] = results[1:carried]
    end
end

"The active nodes that the gradient of `results` flows through, arguments first."
function active_path(results::Vector{Node}, variables::Vector{Node})::Vector{Node}
    nodes, leaves, needed = reachable(results), Set{Node}(variables), Set{Node}(results)
    active = active_nodes(nodes, variables)
    for node in Iterators.reverse(nodes)
        node in needed && node in active && !(node in leaves) && union!(needed, node.args)
    end
    return filter!(node -> node in needed && node in active, nodes)
end

"`results` with the composites on their active path decomposed, and that path."
function primitive_path(results::Vector{Node}, variables::Vector{Node})::NTuple{2, Vector{Node}}
    # A variable is a mark that this gradient, or an enclosing one, must still find.
    decomposes(node::Node)::Bool = is_composite(node) && node.op !== :variable
    path = active_path(results, variables)
    any(decomposes, path) || return results, path
    simpler = rewrite_only(x -> decomposes(x) ? operation(x).decomposition(x) : x, path, results)
    return primitive_path(simpler, variables)
end

"A function being copied out of a graph: its graph, the nodes that it takes, and each node's copy."
struct Extraction
    graph::Graph
    args::Vector{Node}
    copies::Dict{Node, Node}
end

"The copy of `x`. A node that has none becomes a parameter."
function copy_of(e::Extraction, x::Node)::Node
    return get!(e.copies, x) do
        push!(e.args, x)
        return input(e.graph, x.type, x.dims)
    end
end

"""
Copy the active `path` into a function that gives `results`. Returns it with its arguments: the
`variables`, and then the inactive nodes that the path reads.
"""
function extract(results::Vector{Node}, path::Vector{Node}, variables::Vector{Node})
    e, on_path = Extraction(Graph(), Node[], Dict{Node, Node}()), Set{Node}(path)
    foreach(x -> copy_of(e, x), variables)
    for node in path
        haskey(e.copies, node) && continue
        if node.op === :scatter
            # Enzyme would credit every write to a repeated id, though only one of them lasts.
            throw(HotLoopError("`scatter` can't be differentiated. Use `scatter_add`."))
        elseif node.op === :loop
            extract_loop!(e, node, on_path)
        else
            args = Node[copy_of(e, arg) for arg in node.args]
            e.copies[node] = node.op === :variable ? args[1] : rebuild(e.graph, node, args)
        end
    end
    copied = Node[copy_of(e, x) for x in results]
    return Body(Node[e.copies[arg] for arg in e.args], copied), e.args
end

"""
The inactive `values` that a loop's active part reads, as nodes of the loop's own graph, each with
whether it is a sequence. One that the body computes is stacked by a second copy of the loop, which
stays outside the differentiated function.
"""
function loop_constants(node::Node, values::Vector{Node})::Vector{Tuple{Node, Bool}}
    loop = node.value::Loop
    (; body, carried) = loop
    known = Dict{Node, Tuple{Node, Bool}}(
        body.parameters[i] => (node.args[i], is_sequence(loop, i))
        for i in (carried + 1):length(node.args)
    )
    for x in values
        copy = constant_in(node.graph, x)
        copy === nothing || (known[x] = (copy, false))
    end
    computed = filter(x -> !haskey(known, x), values)
    if !isempty(computed)
        stacking = loop_node(with_results(loop, Node[body.results[1:carried]; computed]), node.args)
        for (i, x) in enumerate(computed)
            known[x] = (result(stacking, carried + i), true)
        end
    end
    return Tuple{Node, Bool}[known[x] for x in values]
end

"Copy the active part of a loop, as a loop whose body is the active path of the original's."
function extract_loop!(e::Extraction, node::Node, on_path::Set{Node})::Nothing
    loop = node.value::Loop
    activity = loop_activity(loop, Bool[arg in on_path for arg in node.args])
    active = findall(activity.parameters)
    wanted = filter(i -> i <= loop.carried || result(node, i) in on_path, findall(activity.results))
    variables = loop.body.parameters[active]
    body, args = extract(primitive_path(loop.body.results[wanted], variables)..., variables)

    sources = Tuple{Node, Bool}[(node.args[i], is_sequence(loop, i)) for i in active]
    append!(sources, loop_constants(node, args[(length(active) + 1):end]))
    values, sequences = Node[copy_of(e, x) for (x, _) in sources], findall(last, sources)
    carried = count(<=(loop.carried), active)
    function iteration(states::Vector{Node}, columns::Vector{Node})
        values[1:carried], values[sequences] = states, columns
        results = inline_reshaped(body, values)
        return results[1:carried], results[(carried + 1):end]
    end
    final, stacked = counted_loop(iteration, loop.count, values[1:carried], values[sequences])
    for (i, copy) in zip(wanted, Node[final; stacked])
        e.copies[result(node, i)] = copy
    end
    return nothing
end

"The gradient of the scalar `loss` in each of `variables`, as the results of one `:gradient` node."
function gradients(loss::Node, variables::Vector{Node})::Vector{Node}
    results, path = primitive_path(Node[loss], variables)
    reached = filter(in(Set(path)), variables)
    found = Dict{Node, Node}(x => constant(loss.graph, x.type, 0, x.dims) for x in variables)
    if !isempty(reached)
        body, args = extract(results, path, reached)
        derived = gradient_call(Objective(body, length(reached)), args)
        merge!(found, Dict{Node, Node}(zip(reached, derived)))
    end
    return Node[found[x] for x in variables]
end

function gradient_call(objective::Objective, args::Vector{Node})::Vector{Node}
    return results_of(add(draft(:gradient, args; attrs = serial(), value = objective)))
end
