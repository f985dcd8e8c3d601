# A rewrite that saves a GPU kernels. Twin networks, such as SAC's critics, do the same operations
# on different weights. Each set of twins becomes one operation, on arrays with one more axis.

"An operation on arrays longer than this takes more time than its launch does, and stays single."
const LONGEST_TWIN = 2^18

"Whether XLA fuses `node` into the kernel that uses it, so that repeating it costs none."
function is_light(node::Node)::Bool
    return operation(node).elementwise || node.op in (:reshape, :broadcast, :permute, :slice)
end

function can_be_twin(node::Node)::Bool
    is_plain_product = node.op === :matmul && size(node, 3) == 1
    is_plain_product || haskey(REDUCTIONS, node.op) || return false
    return all(x -> length(x) <= LONGEST_TWIN, Node[node; node.args])
end

"""
The sets of twins among `nodes`, which come arguments first.

Nodes are of one kind if they are the same operation, on arguments that light operations make from
the same kinds. A node is never of the kind of one that it depends on, so twins can run together.
Light operations don't count, since the two sides of a minimum get different ones in its gradient.
"""
function twins_among(nodes::Vector{Node}, flags::Dict{Node, Node})::Vector{Vector{Node}}
    kinds, members = Dict{Any, Int}(), Vector{Node}[]
    sources = Dict{Node, BitSet}()
    for node in nodes
        if is_light(node)
            sources[node] = union(BitSet(), (sources[x] for x in node.args)...)
            continue
        end
        # A node that a `when` can skip is no twin of one that it can't.
        flag = get(flags, node, nothing)
        key = isempty(node.args) ?
            (node.type, node.dims) :
            (node.op, node.type, node.attrs, flag, [(x.dims, sources[x]) for x in node.args])
        kind = get!(() -> length(push!(members, Node[])), kinds, key)
        push!(members[kind], node)
        sources[node] = BitSet(kind)
    end
    return filter(twins -> length(twins) > 1 && can_be_twin(twins[1]), members)
end

"The state of one rewrite. Nodes are rebuilt as they are asked for, each in two ways at most."
struct Twinning
    "Each twin's set."
    twins::Dict{Node, Vector{Node}}
    singles::Dict{Node, Node}
    stacks::Dict{Vector{Node}, Node}
end

"`x`, which has `count` arrays of size `dims` end to end, with those along axis `rank + 1`."
function with_twin_axis(x::Node, dims::Shape, rank::Int, count::Int)::Node
    return reshape_to(x, Int[at_rank(dims, rank); count])
end

"The values of `nodes` along axis `rank + 1`. If they are all one node, that axis has size 1."
function stacked(t::Twinning, nodes::Vector{Node}, rank::Int)::Node
    allequal(nodes) && return t.singles[nodes[1]]
    haskey(t.stacks, nodes) || (t.stacks[nodes] = new_stack(t, nodes))
    return with_twin_axis(t.stacks[nodes], nodes[1].dims, rank, length(nodes))
end

"Whether `nodes` are one operation, with the same attributes, on arguments of the same sizes."
function are_alike(nodes::Vector{Node})::Bool
    form(x::Node) = (x.op, x.attrs, ArrayType[array_type(arg) for arg in x.args])
    return allequal(map(form, nodes))
end

function new_stack(t::Twinning, nodes::Vector{Node})::Node
    node, rank = nodes[1], length(nodes[1].dims)
    is_light(node) && are_alike(nodes) && return all_at_once(t, nodes)
    parts = Node[t.singles[x] for x in nodes]
    return concatenate(parts, rank + 1)
end

"One operation that does what all of `nodes` do."
function all_at_once(t::Twinning, nodes::Vector{Node})::Node
    node, count = nodes[1], length(nodes)
    rank = maximum(x -> length(x.dims), Node[node; node.args])
    rank = max(rank, node.op === :matmul ? 2 : 0, node.op === :permute ? length(node.attrs) : 0)
    args = Node[stacked(t, Node[x.args[i] for x in nodes], rank) for i in eachindex(node.args)]
    dims = Int[at_rank(node.dims, rank); count]
    node.op === :reshape && return reshape_to(args[1], dims)
    node.op === :broadcast && return broadcast_to(args[1], dims)
    node.op === :permute && return permute(args[1], node.attrs)
    node.op === :matmul && return twin_product(args[1], args[2], dims)
    if node.op === :slice
        starts = Int[window_start(node, axis) for axis in 1:rank]
        return slice(args[1], starts, Int[window_step(node, axis) for axis in 1:rank], dims)
    end
    return make(draft(node.op, args; node.type, node.attrs))
end

function twin_product(a::Node, b::Node, dims::Shape)::Node
    k, n, count = size(a, 2), dims[2], dims[3]
    size(a, 3) == 1 && return reshape_to(matmul(a, reshape_to(b, [k, n * count])), dims)
    return matmul(a, broadcast_to(b, [k, n, count]))
end

"Make each set of twin products or reductions one operation, with the light work before it."
function with_batched_twins(roots::Vector{Node})::Vector{Node}
    nodes = reachable(roots)
    sets = twins_among(nodes, governing_flags(nodes, roots))
    twins = Dict{Node, Vector{Node}}(node => set for set in sets for node in set)
    t = Twinning(twins, Dict{Node, Node}(), Dict{Vector{Node}, Node}())
    # By the longest path of heavy nodes, so that all arguments of a set come before any of it.
    depths = Dict{Node, Int}()
    for node in nodes
        depths[node] = maximum(x -> depths[x], node.args; init = 0) + !is_light(node)
    end
    for node in sort(nodes; by = x -> depths[x], alg = MergeSort)
        haskey(t.singles, node) && continue
        if haskey(twins, node)
            set, rank = twins[node], length(node.dims)
            t.stacks[set] = whole = all_at_once(t, set)
            whole = with_twin_axis(whole, node.dims, rank, length(set))
            for (index, twin) in enumerate(set)
                t.singles[twin] = slice(whole, rank + 1, index - 1, 1)
            end
        else
            t.singles[node] = rebuild(node.graph, node, Node[t.singles[x] for x in node.args])
        end
    end
    return after_pass(with_batched_twins, roots, Node[t.singles[root] for root in roots])
end
