# Printing `when` as `stablehlo.if`, so that a back end skips the work that only its true side
# needs.

"Whether skipping `node` is worth a branch, as it is for a matrix product or a loop."
is_costly(node::Node)::Bool = operation(node).costly

"For each node that only the true sides of one flag's `when`s need, that flag."
function governing_flags(nodes::Vector{Node}, results::Vector{Node})::Dict{Node, Node}
    flags, always = Dict{Node, Node}(), Set{Node}(results)
    for node in Iterators.reverse(nodes)
        node in always && delete!(flags, node)
        for (position, arg) in enumerate(node.args)
            flag = get(flags, node, node.op === :when && position == 2 ? node.args[1] : nothing)
            (flag === nothing || get!(flags, arg, flag) !== flag) && push!(always, arg)
        end
    end
    return flags
end

"The nodes under `flags` that the true sides of `whens` need, arguments first."
function true_side(whens::Vector{Node}, flags::Dict{Node, Node})::Vector{Node}
    seen, stack = Set{Node}(), Node[node.args[2] for node in whens]
    while !isempty(stack)
        node = pop!(stack)
        (node in seen || node.op === :input || !haskey(flags, node)) && continue
        push!(seen, node)
        append!(stack, node.args)
    end
    return sort!(collect(seen); by = node -> node.id)
end

function print_side(p::Printer, whens::Vector{Node}, position::Int)::Vector{Tensor}
    values = Tensor[expanded(p, node.args[position], node.dims) for node in whens]
    println(p.io, "  stablehlo.return ", names_of(values), " : ", types_of(values))
    return values
end

"Print `whens`, which share a flag and don't depend on each other, and the `work` that they govern."
function print_branch(p::Printer, whens::Vector{Node}, work::Vector{Node})::Nothing
    # A branch is a barrier to fusion, which costs more than elementwise work does.
    any(is_costly, work) || return print_nodes(p, Node[work; whens])
    flag, name = ranked(p, whens[1].args[1], 0), fresh(p, Bool, Int[]).name
    println(p.io, "  $name:$(length(whens)) = \"stablehlo.if\"($(flag.name)) ({")
    print_nodes(p, work)
    print_side(p, whens, 2)
    println(p.io, "  }, {")
    types = types_of(print_side(p, whens, 3))
    println(p.io, "  }) : (tensor<i1>) -> ($types)")
    for (index, node) in enumerate(whens)
        p.values[node] = Tensor("$name#$(index - 1)", node.type, node.dims)
    end
    return nothing
end

"""
Print all that `results` need, in stages. A stage ends with its `when`s, which only later ones read.
"""
function print_with_branches(p::Printer, results::Vector{Node})::Nothing
    nodes = reachable(results)
    union!(p.scattered, Node[x.args[1] for x in nodes if x.op in (:scatter, :scatter_add)])
    flags, stages = governing_flags(nodes, results), Dict{Node, Int}()
    is_branch(node::Node) = node.op === :when && !haskey(flags, node)
    for node in nodes
        stages[node] = maximum(arg -> stages[arg] + is_branch(arg), node.args; init = 0)
    end
    for stage in 0:maximum(values(stages))
        own = filter(node -> stages[node] == stage && !haskey(flags, node), nodes)
        print_nodes(p, filter(!is_branch, own))
        branches = filter(is_branch, own)
        for flag in unique(Node[node.args[1] for node in branches])
            whens = filter(node -> node.args[1] === flag, branches)
            print_branch(p, whens, true_side(whens, flags))
        end
    end
    return nothing
end
