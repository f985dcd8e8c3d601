# Walking and rewriting graphs. Nodes never change, so a pass builds new ones and returns new roots.

"Everything that `roots` need, arguments first. Nodes with ids below `oldest` are left out."
function reachable(roots::Vector{Node}; oldest::Int = 0)::Vector{Node}
    seen, stack = Set{Node}(), copy(roots)
    while !isempty(stack)
        node = pop!(stack)
        (node.id < oldest || node in seen) && continue
        push!(seen, node)
        append!(stack, node.args)
    end
    return sort!(collect(seen); by = node -> node.id)
end

"How often each node is an argument or a root."
function use_counts(roots::Vector{Node})::Dict{Node, Int}
    counts = Dict{Node, Int}()
    for node in reachable(roots)
        counts[node] = 0
        foreach(arg -> counts[arg] += 1, node.args)
    end
    foreach(root -> counts[root] += 1, roots)
    return counts
end

"The operation of `node` on other arguments of the same types and shapes, simplified anew."
function rebuild(graph::Graph, node::Node, args::Vector{Node})::Node
    graph === node.graph && args == node.args && return node
    (; op, type, dims, attrs, value) = node
    return operation(node).build(draft(op, args; graph, type, dims, attrs, value))
end

"Rebuild `roots` in `graph`, with `replaced` standing in for some of the nodes below them."
function substitute(graph::Graph, roots::Vector{Node}, replaced::Dict{Node, Node})::Vector{Node}
    for node in reachable(roots)
        haskey(replaced, node) && continue
        replaced[node] = rebuild(graph, node, Node[replaced[arg] for arg in node.args])
    end
    return Node[replaced[root] for root in roots]
end

"The results of `body` on `args`, built in the arguments' graph."
function inline(body::Body, args::Vector{Node})::Vector{Node}
    return substitute(args[1].graph, body.results, Dict{Node, Node}(zip(body.parameters, args)))
end

"""
Pass every node, from the inputs up, through `rule(node, uses)`, which returns the node or an equal
value. `uses` has the number of users of each node passed so far.
"""
function rewrite(@nospecialize(rule), roots::Vector{Node})::Vector{Node}
    before, uses, replaced = use_counts(roots), Dict{Node, Int}(), Dict{Node, Node}()
    for node in reachable(roots)
        new = rule(rebuild(node.graph, node, Node[replaced[arg] for arg in node.args]), uses)::Node
        uses[new] = get(uses, new, 0) + before[node]
        replaced[node] = new
    end
    return after_pass(rule, roots, Node[replaced[root] for root in roots])
end

"""
Rebuild `nodes`, which come arguments first, each through `rule(node)`, and return what becomes of
`roots`. Unlike [`rewrite`](@ref), this leaves the rest of the graph unvisited.
"""
function rewrite_only(@nospecialize(rule), nodes::Vector{Node}, roots::Vector{Node})::Vector{Node}
    replaced = Dict{Node, Node}()
    latest(x::Node)::Node = get(replaced, x, x)
    for node in nodes
        replaced[node] = rule(rebuild(node.graph, node, Node[latest(x) for x in node.args]))
    end
    return Node[latest(root) for root in roots]
end

is_composite(node::Node)::Bool = operation(node).decomposition !== nothing

"""
Replace each composite by its decomposition, unless the back end `supports(node)`. A decomposition
may hold other composites, so this repeats until none is left. A back end calls it on each loop's
body when it comes to the loop.
"""
function decompose(@nospecialize(supports), roots::Vector{Node})::Vector{Node}
    is_lacking(node::Node)::Bool = is_composite(node) && !supports(node)::Bool
    decomposed(node::Node, _) = is_lacking(node) ? operation(node).decomposition(node) : node
    while any(is_lacking, reachable(roots))
        roots = rewrite(decomposed, roots)
    end
    return roots
end
