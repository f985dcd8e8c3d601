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

"""
Give the flag `is_first` to the work that every step needs, and that depends only on constants and
on the inputs in `settings`. A call then does that work once.
"""
function hoist!(needs::Needs, roots::Vector{Node}, settings::Set{Node}, is_first::Node)::Needs
    invariant = copy(settings)
    for node in IR.reachable(roots)
        node.op !== :input && all(in(invariant), node.args) || continue
        # The two sides of a `when` write one buffer, and one of them has a flag of its own.
        node.op !== :when && needs[node] === nothing || continue
        push!(invariant, node)
        needs[node] = is_first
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

"The longest column that a map takes. Its registers hold whole columns."
const MOST_ROWS = 4096

"The length of the columns that `node` reduces, if a map can do that. Otherwise 0."
function reduced_rows(node::Node)::Int
    (node.op, node.type) in ROW_REDUCTIONS && length(node) > 1 || return 0
    rows = length(node.args[1]) ÷ length(node)
    return rows <= MOST_ROWS && spreads(node.dims, node.args[1].dims) ? rows : 0
end

"Whether broadcasting `from` to `to` fills each column of a matrix with one element."
function spreads(from::Shape, to::Shape)::Bool
    first = findfirst(>(1), from)
    return first !== nothing && from[first:end] == to[first:end]
end

"""
What a map runs over: `count` elements in columns of `rows`, which is 1 while nothing has chosen
it.
"""
const Domain = @NamedTuple{count::Int, rows::Int}

"The domain of a map that does the work of two others, or `nothing` if there is none."
function joint_domain(a::Union{Domain, Nothing}, b::Domain)::Union{Domain, Nothing}
    (a === nothing || a == b) && return a
    plain, other = a.rows == 1 ? (a, b) : (b, a)
    fits = plain.rows == 1 && plain.count in (other.count, other.count ÷ other.rows)
    return fits ? other : nothing
end

"Nodes that one instruction computes, and those of them that are used elsewhere."
mutable struct Group
    const nodes::Vector{Node}
    const kept::Set{Node}
    domain::Domain
    # The most instruction boundaries on any path from it to a root.
    const depth::Int
    "The group that it has been merged into."
    leader::Union{Group, Nothing}
end

function leader_of(group::Group)::Group
    while group.leader !== nothing
        group = group.leader = something(group.leader.leader, group.leader)
    end
    return group
end

"For each node that holds a number for each column of a reduction, that reduction's domain."
function column_domains(nodes::Vector{Node})::Dict{Node, Domain}
    domains = Dict{Node, Domain}()
    for node in nodes
        rows = reduced_rows(node)
        rows > 0 && (domains[node] = Domain((rows * length(node), rows)))
        is_elementwise(node) &&
            for source in map(unreshaped, node.args)
                length(source) == length(node) && haskey(domains, source) || continue
                domains[node] = domains[source]
            end
    end
    return domains
end

"The domain of a map that computes both `user` and its argument `arg`, or `nothing`."
function edge_domain(user::Node, arg::Node, columns::Dict{Node, Domain})::Union{Domain, Nothing}
    source = unreshaped(arg)
    is_elementwise(source) || reduced_rows(source) > 0 || return nothing
    is_elementwise(user) || return reduced_rows(user) > 0 ? columns[user] : nothing
    length(source) == length(user) && return Domain((length(user), 1))
    domain = Domain((length(user), length(user) ÷ length(source)))
    return get(columns, source, nothing) == domain && spreads(arg.dims, user.dims) ?
        domain :
        nothing
end

"""
Divide the nodes that compute something into groups, in an order in which they can run.

Going back from the roots, a node joins its deepest users if it can be fused with them all, and
otherwise starts a deeper group. Every edge between groups leads to a smaller depth, so they form no
cycle. A node that is stored straight into a concatenation (`joins`) takes that one's depth.
"""
function fusion_groups(roots::Vector{Node}, needs::Needs, joins::Dict{Node, Node})::Vector{Group}
    nodes = filter!(node -> !is_view(node) && !isempty(node.args), IR.reachable(roots))
    columns, outputs = column_domains(nodes), Set{Node}(map(origin, roots))
    users, group_of = Dict{Node, Vector{Pair{Node, Node}}}(), Dict{Node, Group}()
    for node in Iterators.reverse(nodes)
        edges = get(() -> Pair{Node, Node}[], users, node)
        depth = maximum(edge -> group_of[edge.first].depth, edges; init = 0)
        own = reduced_rows(node) > 0 ? columns[node] : Domain((length(node), 1))
        domain, joined = own, Group[]
        for (user, arg) in edges
            group = leader_of(group_of[user])
            group.depth == depth && !haskey(joins, node) || continue
            edge = needs[user] === needs[node] ? edge_domain(user, arg, columns) : nothing
            domain = edge === nothing ? nothing : joint_domain(domain, edge)
            domain = joint_domain(domain, group.domain)
            push!(joined, group)
        end
        is_alone = domain === nothing
        group = Group([], Set(), something(domain, own), depth + is_alone, nothing)
        is_alone || foreach(other -> other.leader = group, joined)
        (is_alone || length(joined) < length(edges)) && push!(outputs, node)
        group_of[node] = group
        foreach(arg -> push!(get!(() -> [], users, origin(arg)), node => arg), node.args)
    end
    groups = Group[]
    for node in nodes
        group = leader_of(group_of[node])
        isempty(group.nodes) && push!(groups, group)
        push!(group.nodes, node)
        node in outputs && push!(group.kept, node)
    end
    return sort!(groups; by = group -> -group.depth, alg = MergeSort)
end
