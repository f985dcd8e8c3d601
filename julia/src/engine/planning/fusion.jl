# Operator fusion: which nodes share an instruction, and which of them a `when` can skip.

const Needs = Dict{Node, Union{Node, Nothing}}

"""
For each node that is needed only when some flag holds, that flag. Under nested `when`s it is the
outermost one. `wanted` gives the same for each root, or `nothing`.
"""
function demand(roots::Vector{Node}, wanted::Vector{Union{Node, Nothing}})::Needs
    needs = Needs()
    need!(node, flag) = needs[node] = get(needs, node, flag) === flag ? flag : nothing
    foreach(need!, roots, wanted)
    for node in reverse!(IR.reachable(roots)), (i, arg) in enumerate(node.args)
        opens = node.op === :when && i == 2 && needs[node] === nothing
        need!(arg, opens ? node.args[1] : needs[node])
    end
    return needs
end

"Whether a node only re-addresses its argument's memory."
is_view(node::Node)::Bool = !isempty(node.args) && IR.operation(node).view !== nothing

is_elementwise(node::Node)::Bool = IR.operation(node).elementwise

"The node whose memory a chain of views refers to."
function origin(node::Node)::Node
    while is_view(node)
        node = node.args[1]
    end
    return node
end

"Nodes that one instruction computes, and those of them that are used elsewhere."
struct Group
    nodes::Vector{Node}
    kept::Set{Node}
end

"""
Divide the nodes that compute something into groups, in an order in which they can run.

A node's depth is the most instruction boundaries on any path from it to a root. Elementwise
neighbours of one depth are fused. Every other edge leads to a smaller depth, so groups form no
cycle.
"""
function fusion_groups(roots::Vector{Node}, needs::Needs)::Vector{Group}
    nodes = filter!(node -> !is_view(node) && !isempty(node.args), IR.reachable(roots))
    function fusable(node::Node, arg::Node)::Bool
        source = unreshaped(arg)
        return is_elementwise(node) &&
            is_elementwise(source) &&
            length(source) == length(node) &&
            needs[source] === needs[node]
    end
    depth = Dict{Node, Int}()
    for node in Iterators.reverse(nodes), arg in node.args
        depth[origin(arg)] = max(
            get(depth, origin(arg), 0),
            get!(depth, node, 0) + !fusable(node, arg),
        )
    end

    leader, kept = Dict{Node, Node}(node => node for node in nodes), Set{Node}(map(origin, roots))
    function find(node::Node)::Node
        while leader[node] !== node
            leader[node] = leader[leader[node]]
            node = leader[node]
        end
        return node
    end
    for node in nodes, arg in node.args
        if fusable(node, arg) && depth[origin(arg)] == depth[node]
            leader[find(origin(arg))] = find(node)
        else
            push!(kept, origin(arg))
        end
    end

    groups, by_leader = Group[], Dict{Node, Group}()
    for node in sort!(nodes; by = node -> -depth[node], alg = MergeSort)
        group = get!(() -> last(push!(groups, Group(Node[], Set{Node}()))), by_leader, find(node))
        push!(group.nodes, node)
        node in kept && push!(group.kept, node)
    end
    return groups
end
