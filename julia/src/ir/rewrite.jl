"Everything that `roots` need, arguments first."
function reachable(roots::Vector{Node})::Vector{Node}
    seen, stack = Set{Node}(), copy(roots)
    while !isempty(stack)
        node = pop!(stack)
        node in seen && continue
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
    op = node.op
    graph === node.graph && args == node.args && return node
    haskey(OPERATIONS, op) && return apply(op, args)
    op === :select && return select(args[1], args[2], args[3])
    op === :when && return when(args[1], args[2], args[3])
    op === :convert && return convert_to(args[1], node.type)
    op === :broadcast && return broadcast_to(args[1], node.dims)
    op === :reshape && return reshape_to(args[1], node.dims)
    op === :permute && return permute(args[1], node.attrs)
    op === :slice && return slice(args[1], node.attrs[1:2:end], node.attrs[2:2:end], node.dims)
    attrs = op in (:array, :gradient) ? serial(graph) : node.attrs
    return intern(graph, op, args, node.type, node.dims, attrs, node.value)
end

"Rebuild `roots` in `graph`, with `replaced` standing in for some of the nodes below them."
function substitute(graph::Graph, roots::Vector{Node}, replaced::Dict{Node, Node})::Vector{Node}
    for node in reachable(roots)
        haskey(replaced, node) && continue
        replaced[node] = rebuild(graph, node, Node[replaced[arg] for arg in node.args])
    end
    return Node[replaced[root] for root in roots]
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
    return Node[replaced[root] for root in roots]
end
