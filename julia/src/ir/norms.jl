# A rewrite that saves XLA kernels. On a small array each costs more than its arithmetic does.

"Arrays up to this long are copied into one, to save a kernel or two for each."
const LONGEST_JOINED = 8192

is_scalar_addition(node::Node)::Bool = node.op === :add && is_float(node) && length(node) == 1

"`x`, if `node` is `sum(x .* x)` of a short array."
function squared_array(node::Node)::Union{Node, Nothing}
    term = node.op === :sum ? node.args[1] : node
    is_square = term.op === :multiply && term.args[1] === term.args[2]
    return is_square && length(term) <= LONGEST_JOINED ? term.args[1] : nothing
end

"The terms of a tree of additions, stopping at those that something else uses too."
function terms_of(node::Node, uses::Dict{Node, Int})::Vector{Node}
    terms, stack = Node[], reverse(node.args)
    while !isempty(stack)
        term = pop!(stack)
        is_inner = is_scalar_addition(term) && uses[term] == 1
        is_inner ? append!(stack, reverse(term.args)) : push!(terms, term)
    end
    return terms
end

"Make each norm over many arrays, such as a network's gradients, one product of their elements."
function with_joined_norms(roots::Vector{Node})::Vector{Node}
    nodes, uses, new = reachable(roots), use_counts(roots), Dict{Node, Node}()
    inner = Set{Node}(
        x
        for node in nodes
        if is_scalar_addition(node)
        for x in node.args
        if uses[x] == 1
    )
    for node in nodes
        new[node] = rebuild(node.graph, node, Node[new[arg] for arg in node.args])
        (is_scalar_addition(node) && !(node in inner)) || continue
        arrays, others = Node[], Node[]
        for term in terms_of(node, uses)
            x = squared_array(term)
            x === nothing ?
                push!(others, new[term]) :
                push!(arrays, reshape_to(new[x], [length(x)]))
        end
        length(arrays) > 2 || continue
        joined = concatenate(arrays, 1)
        total = matmul(reshape_to(joined, [1, length(joined)]), joined)
        new[node] = foldl((a, b) -> apply(:add, a, b), others; init = total)
    end
    return after_pass(with_joined_norms, roots, Node[new[root] for root in roots])
end
