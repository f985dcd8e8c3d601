# Counted loops. A front end builds a body in the graph that it is working in, on placeholder
# inputs. `close_loop` then moves what depends on those into a graph of its own. The rest stays
# outside, so loop-invariant work is done once.

"""
The value of a `:loop` node: a body that runs `count` times.

The node's arguments and the body's parameters come in three groups. First are the `carried` values,
which each iteration replaces. Then come the `sequences`, matrices of which each iteration gets one
column. The rest are the same in every iteration.

The body returns the new carried values, then its outputs. The node's results are the last carried
values, then for each output a matrix with one column per iteration.

`backwards` changes no value. It tells a back end to store those columns from last to first, as the
sequences are stored, so that reversing them again is free.
"""
struct Loop
    body::Body
    count::Int
    carried::Int
    sequences::Int
    backwards::Bool
end

"Whether argument number `index` gives each iteration a column."
is_sequence(loop::Loop, index::Int)::Bool = 0 < index - loop.carried <= loop.sequences

"The body's per-iteration outputs."
outputs_of(loop::Loop)::Vector{Node} = loop.body.results[(loop.carried + 1):end]

"The same loop, with a body that returns `results`."
function with_results(loop::Loop, results::Vector{Node})::Loop
    body = Body(loop.body.parameters, results)
    return Loop(body, loop.count, loop.carried, loop.sequences, loop.backwards)
end

function loop_node(loop::Loop, args::Vector{Node})::Node
    return add(draft(:loop, args; attrs = serial(), value = loop))
end

"Whether `x` is a whole matrix with its columns in reverse."
function is_reversal(x::Node)::Bool
    return x.op === :slice && x.dims == x.args[1].dims && x.attrs == [0, 1, size(x, 2) - 1, -1]
end

function reversed_columns(x::Node)::Node
    return is_reversal(x) ? x.args[1] : slice(x, 2, size(x, 2) - 1, size(x, 2), -1)
end

"Whether a matrix's columns lie in memory from last to first."
function is_backwards(x::Node)::Bool
    is_reversal(x) && return !is_backwards(x.args[1])
    loop = x.op === :result ? x.args[1].value : nothing
    return loop isa Loop && loop.backwards && x.attrs[1] > loop.carried
end

"Whether most of the elements of `sequences` are stored backwards."
function are_backwards(sequences::Vector{Pair{Node, Node}})::Bool
    return sum(Int[is_backwards(x) ? length(x) : -length(x) for (_, x) in sequences]) > 0
end

"A copy of `x` in `graph` if `x` is one constant number, broadcast or not. Otherwise `nothing`."
function constant_in(graph::Graph, x::Node)::Union{Node, Nothing}
    source = unbroadcast(x)
    return source.op === :constant ? constant(graph, x.type, source.value, x.dims) : nothing
end

"Like [`inline`](@ref), for arguments that have their parameters' elements in another shape."
function inline_reshaped(body::Body, args::Vector{Node})::Vector{Node}
    return inline(body, Node[reshape_to(x, p.dims) for (x, p) in zip(args, body.parameters)])
end

"A carried value of a loop under construction: its placeholder, and its first and next values."
struct Carried
    placeholder::Node
    initial::Node
    next::Node
end

"""
The nodes that `results` need and that depend on `placeholders`, arguments first. The search stops
at nodes older than the placeholders, so it costs no more than the body is long.
"""
function dependents(results::Vector{Node}, placeholders::Vector{Node})::Vector{Node}
    varying = Set{Node}(placeholders)
    oldest = minimum(node -> node.id, placeholders; init = typemax(Int))
    return filter!(reachable(results; oldest)) do node
        any(in(varying), node.args) && push!(varying, node)
        return node in varying
    end
end

"""
Make a loop of a body that was built on placeholders. `sequences` pairs each column's placeholder
with its matrix. Returns the last carried values, then the stacked outputs.
"""
function close_loop(
    count::Int,
    carried::Vector{Carried},
    sequences::Vector{Pair{Node, Node}},
    outputs::Vector{Node};
    backwards::Bool = are_backwards(sequences),
)::Vector{Node}
    results = Node[Node[x.next for x in carried]; outputs]
    sources = Pair{Node, Node}[x.placeholder => x.initial for x in carried]
    varying = dependents(results, map(first, Pair{Node, Node}[sources; sequences]))
    if isempty(carried) && isempty(varying)
        return Node[broadcast_to(reshape_to(y, [length(y)]), [length(y), count]) for y in outputs]
    end
    used = Set{Node}(varying)
    append!(sources, filter(pair -> pair.first in used, sequences))

    inner, args = Graph(), map(last, sources)
    parameters = Node[input(inner, x.type, x.dims) for (x, _) in sources]
    copies = Dict{Node, Node}(zip(map(first, sources), parameters))
    captured(x::Node)::Node = get!(copies, x) do
        copy = constant_in(inner, x)
        copy === nothing || return copy
        push!(args, x)
        return last(push!(parameters, input(inner, x.type, x.dims)))
    end
    for node in varying
        haskey(copies, node) || (copies[node] = rebuild(inner, node, map(captured, node.args)))
    end
    body = Body(parameters, Node[captured(x) for x in results])
    loop = Loop(body, count, length(carried), length(sources) - length(carried), backwards)
    return results_of(count == 1 ? only_iteration(loop, args) : loop_node(loop, args))
end

"The results of a loop that runs once, without the loop."
function only_iteration(loop::Loop, args::Vector{Node})::Node
    results = inline_reshaped(loop.body, args)
    flat(i::Int) = i > loop.carried ? reshape_to(results[i], [length(results[i])]) : results[i]
    return tuple_of(Node[flat(i) for i in eachindex(results)])
end

"""
    counted_loop(f, count, initial, sequences) -> (final, stacked)

Repeat `f(carried, columns) -> (next, outputs)`, where all four are vectors of nodes. Each of
`sequences` and `stacked` is a matrix with `count` columns. `f` is called once, and may use any
other node of the graph.

    (total,), (sums,) = counted_loop(size(x, 2), [start], [x]) do (sum,), (column,)
        next = apply(:add, sum, column)
        return [next], [next]
    end
"""
function counted_loop(
    @nospecialize(f),
    count::Int,
    initial::Vector{Node},
    sequences::Vector{Node},
)::Tuple{Vector{Node}, Vector{Node}}
    states = Node[input(x.graph, x.type, x.dims) for x in initial]
    columns = Node[input(x.graph, x.type, [size(x, 1)]) for x in sequences]
    next, outputs = f(states, columns)::Tuple{Vector{Node}, Vector{Node}}
    if map(array_type, next) != map(array_type, initial)
        throw(HotLoopError("A loop carries $initial, but its body gives $next."))
    end
    carried = Carried[Carried(states[i], initial[i], next[i]) for i in eachindex(states)]
    pairs = Pair{Node, Node}[column => x for (column, x) in zip(columns, sequences)]
    results = close_loop(count, carried, pairs, outputs)
    return results[1:length(initial)], results[(length(initial) + 1):end]
end
