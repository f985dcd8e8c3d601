# Moves work out of counted loops. One large product is faster than many thin ones, and threads can
# share it. So a product that no later iteration waits for is taken once, for all iterations
# together: before the loop if its factors are known by then, and otherwise after it.

"The most elements that moving one product may stack. A very long loop keeps its small memory."
const MOST_STACKED = 2^26

"A loop whose body is on placeholders in the graph around it, as [`close_loop`](@ref) takes it."
struct OpenLoop
    count::Int
    backwards::Bool
    carried::Vector{Carried}
    sequences::Vector{Pair{Node, Node}}
    outputs::Vector{Node}
end

function open_loop(node::Node)::OpenLoop
    loop, sequences = node.value::Loop, Pair{Node, Node}[]
    parameters = map(eachindex(node.args)) do i
        x, arg = loop.body.parameters[i], node.args[i]
        i <= loop.carried && return input(node.graph, x.type, x.dims)
        is_sequence(loop, i) || return arg
        is_uniform(arg) && return broadcast_to(unbroadcast(arg), x.dims)
        return last(push!(sequences, input(node.graph, x.type, x.dims) => arg)).first
    end
    results = inline(loop.body, parameters)
    changing = Node[parameters[1:(loop.carried)]; Node[x for (x, _) in sequences]]
    results = rewrite_only(untransposed, dependents(results, changing), results)
    carried = Carried[Carried(parameters[i], node.args[i], results[i]) for i in 1:(loop.carried)]
    outputs = results[(loop.carried + 1):end]
    return OpenLoop(loop.count, loop.backwards, carried, sequences, outputs)
end

function iteration_results(loop::OpenLoop)::Vector{Node}
    return Node[Node[x.next for x in loop.carried]; loop.outputs]
end

function placeholders(loop::OpenLoop)::Vector{Node}
    return Node[Node[x.placeholder for x in loop.carried]; Node[x for (x, _) in loop.sequences]]
end

"Swap a stack between the order of the iterations and the order in which the loop stores it."
stored_order(loop::OpenLoop, stack::Node)::Node = loop.backwards ? reversed_columns(stack) : stack

"The stack of every iteration's `x`, as one matrix with the rows of `x`."
function side_by_side(loop::OpenLoop, x::Node, stack::Node)::Node
    return reshape_to(stored_order(loop, stack), [size(x, 1), length(stack) ÷ size(x, 1)])
end

"The reverse of [`side_by_side`](@ref)."
function as_stack(loop::OpenLoop, matrix::Node)::Node
    return stored_order(loop, reshape_to(matrix, [length(matrix) ÷ loop.count, loop.count]))
end

can_stack(loop::OpenLoop, x::Node)::Bool = length(x) <= MOST_STACKED ÷ loop.count

is_matrix_product(x::Node)::Bool = x.op === :matmul && size(x, 3) == 1

"Whether `x` is an invariant matrix times one that varies."
function is_linear_map(x::Node, varying::Set{Node})::Bool
    return is_matrix_product(x) && !(x.args[1] in varying) && x.args[2] in varying
end

"A transposed product as the product of the transposes, so that the rules here see it."
function untransposed(x::Node)::Node
    x.op === :permute && x.attrs == [2, 1] && is_matrix_product(x.args[1]) || return x
    return matmul(transposed(x.args[1].args[2]), transposed(x.args[1].args[1]))
end

"Take each product of an invariant matrix and a sequence before the loop, with any bias."
function hoist_products(loop::OpenLoop)::OpenLoop
    results, sequences = iteration_results(loop), copy(loop.sequences)
    nodes = dependents(results, placeholders(loop))
    varying, stacks, products = Set{Node}(nodes), Dict{Node, Node}(sequences), Dict{Node, Node}()
    function hoisted(x::Node, matrix::Node)::Node
        column = input(x.graph, x.type, x.dims)
        products[column], stacks[column] = matrix, as_stack(loop, matrix)
        return last(push!(sequences, column => stacks[column])).first
    end
    function moved(x::Node)::Node
        if is_linear_map(x, varying) && can_stack(loop, x)
            a, b = x.args
            stack = get(stacks, unreshaped(b), nothing)
            stack === nothing || return hoisted(x, matmul(a, side_by_side(loop, b, stack)))
        elseif x.op === :add
            for (product, bias) in (x.args, reverse(x.args))
                is_bias = !(bias in varying) && length(bias) == size(bias, 1) == size(product, 1)
                is_bias && haskey(products, product) || continue
                return hoisted(x, apply(:add, products[product], bias))
            end
        end
        return x
    end
    results = rewrite_only(nodes, results) do node
        new = moved(node)
        (haskey(stacks, new) || any(in(varying), new.args)) && push!(varying, new)
        return new
    end
    carried = Carried[Carried(x.placeholder, x.initial, y) for (x, y) in zip(loop.carried, results)]
    outputs = results[(length(carried) + 1):end]
    return OpenLoop(loop.count, loop.backwards, carried, sequences, outputs)
end

"The terms of a sum, through each addition in the body that nothing else uses."
function terms_of(x::Node, uses::Dict{Node, Int}, varying::Set{Node})::Vector{Node}
    terms, pending = Node[], Node[x]
    while !isempty(pending)
        term = unreshaped(pop!(pending))
        is_sum = term.op === :add && term in varying && uses[term] == 1
        is_sum &= all(y -> y.dims == term.dims, term.args)
        is_sum ? append!(pending, term.args) : push!(terms, term)
    end
    return terms
end

"""
What to stack so that `term` can be summed over all iterations after the loop: a product's two
factors, with the summed axis last, or the matrix whose columns it sums. Otherwise nothing.
"""
function summed_factors(loop::OpenLoop, term::Node, varying::Set{Node})::Vector{Node}
    all(x -> x in varying && can_stack(loop, x), term.args) || return Node[]
    is_matrix_product(term) && return Node[term.args[1], transposed(term.args[2])]
    term.op === :sum && last(term.attrs) == length(term.args[1].dims) || return Node[]
    return Node[reshape_to(term.args[1], [length(term), length(term.args[1]) ÷ length(term)])]
end

"""
For each carried value that only accumulates products and sums, such as a weight's gradient, the
[`summed_factors`](@ref) of its terms.
"""
function accumulators(loop::OpenLoop, varying::Set{Node})::Dict{Int, Vector{Vector{Node}}}
    found, results = Dict{Int, Vector{Vector{Node}}}(), iteration_results(loop)
    uses = Dict{Node, Int}()
    for x in Node[results; Node[arg for node in varying for arg in node.args]]
        uses[x] = get(uses, x, 0) + 1
    end
    for (i, (; placeholder, next)) in enumerate(loop.carried)
        terms = terms_of(next, uses, varying)
        count(==(placeholder), terms) == 1 || continue
        filter!(!=(placeholder), terms)
        factors = Vector{Node}[summed_factors(loop, term, varying) for term in terms]
        any(isempty, factors) && continue
        others = Node[results[1:(i - 1)]; results[(i + 1):end]; terms]
        isempty(dependents(others, Node[placeholder])) && (found[i] = factors)
    end
    return found
end

"The positions of the carried values that `roots` need, in this iteration or through later ones."
function live_carried(loop::OpenLoop, kept::Vector{Int}, roots::Vector{Node})::Vector{Int}
    all_carried = Node[x.placeholder for x in loop.carried]
    while true
        needed = dependents(Node[roots; Node[x.next for x in loop.carried[kept]]], all_carried)
        more = union(kept, findall(in(Set{Node}(needed)), all_carried))
        length(more) == length(kept) && return sort(kept)
        kept = more
    end
end

"""
Close `loop` for the sake of its `wanted` results, and return those by their numbers. Accumulated
products, and outputs that are an invariant matrix times another, are taken after it. Each value is
stacked once, and a sequence not at all.
"""
function sink_products(loop::OpenLoop, wanted::Vector{Int})::Dict{Int, Node}
    varying = Set{Node}(dependents(iteration_results(loop), placeholders(loop)))
    sums, count = accumulators(loop, varying), length(loop.carried)
    sinks(y::Node)::Bool = is_linear_map(y, varying) && can_stack(loop, y.args[2])
    needed = Node[]
    for i in wanted
        haskey(sums, i) && foreach(factors -> append!(needed, factors), sums[i])
        i > count || continue
        y = unreshaped(loop.outputs[i - count])
        push!(needed, sinks(y) ? y.args[2] : y)
    end
    stacks = Dict{Node, Node}(loop.sequences)
    outputs = filter!(y -> !haskey(stacks, y), unique!(Node[unreshaped(y) for y in needed]))
    kept = live_carried(loop, filter(i -> i <= count && !haskey(sums, i), wanted), outputs)
    closed = close_loop(loop.count, loop.carried[kept], loop.sequences, outputs; loop.backwards)
    merge!(stacks, Dict{Node, Node}(zip(outputs, closed[(length(kept) + 1):end])))

    joined(x::Node)::Node = side_by_side(loop, x, stacks[unreshaped(x)])
    results = Dict{Int, Node}(zip(kept, closed))
    for i in wanted
        if haskey(sums, i)
            total = loop.carried[i].initial
            for factors in sums[i]
                term = length(factors) == 1 ?
                    reduce_along(:sum, joined(factors[1]), [2]) :
                    matmul(joined(factors[1]), transposed(joined(factors[2])))
                total = apply(:add, total, reshape_to(term, total.dims))
            end
            results[i] = total
        elseif i > count
            y = unreshaped(loop.outputs[i - count])
            results[i] = sinks(y) ? as_stack(loop, matmul(y.args[1], joined(y.args[2]))) : stacks[y]
        end
    end
    return results
end

"Move products out of each loop, and drop the results that nothing reads."
function move_out_of_loops(roots::Vector{Node})::Vector{Node}
    nodes = reachable(roots)
    any(node -> node.op === :loop, nodes) || return roots
    wanted = Dict{Node, Vector{Int}}()
    for node in nodes
        node.op === :result && push!(get!(() -> Int[], wanted, node.args[1]), node.attrs[1])
    end
    replaced, results = Dict{Node, Node}(), Dict{Node, Dict{Int, Node}}()
    for node in nodes
        if node.op === :result && haskey(results, node.args[1])
            replaced[node] = results[node.args[1]][node.attrs[1]]
            continue
        end
        new = replaced[node] = rebuild(node.graph, node, Node[replaced[arg] for arg in node.args])
        node.op === :loop || continue
        results[node] = sink_products(hoist_products(open_loop(new)), sort(wanted[node]))
    end
    return after_pass(move_out_of_loops, roots, Node[replaced[root] for root in roots])
end
