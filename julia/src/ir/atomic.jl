# A step that keeps its own promises, for a back end that only repeats it: a failed check stores
# nothing, and a costly final output is worked out only when it is wanted.

"`node`, a chain of scatters onto `old`, changing nothing unless `flag`. Otherwise `nothing`."
function scattered_if(flag::Node, node::Node, old::Node)::Union{Node, Nothing}
    node === old && return old
    if node.op === :when && node.args[3] === old
        return scattered_if(apply(:and, flag, node.args[1]), node.args[2], old)
    end
    node.op in (:reshape, :scatter, :scatter_add) || return nothing
    table = scattered_if(flag, node.args[1], old)
    table === nothing && return nothing
    node.op === :reshape && return reshape_to(table, node.dims)
    ids = node.args[2]
    return scatter(
        node.op,
        table,
        select(flag, ids, constant(ids.graph, ids.type, -1)),
        node.args[3],
    )
end

"A state after the step. Choosing between two whole tables would copy one, so their ids are chosen."
function stored_if(flag::Node, port::Port)::Node
    sparse = scattered_if(flag, port.update, port.node)
    return sparse === nothing ? select(flag, port.update, port.node) : sparse
end

"""
Rewrite `values` so that what is worked out from a new state, as weights are from Adam's moments,
reads the state as it is stored. The two differ only on a step that fails, whose results are
dropped. Otherwise XLA's CPU back end works out the moments twice, and copies the old ones to do so.
"""
function reading_stored(flag::Node, values::Vector{Node})::Vector{Node}
    earlier, chosen = Set{Node}(reachable([flag])), Dict{Node, Node}()
    for x in values
        x.op === :select && x.args[1] === flag || continue
        new = x.args[2]
        is_worked_out = !isempty(new.args) && !(new in earlier) && new.dims == x.dims
        is_worked_out && get!(chosen, new, x)
    end
    replaced = Dict{Node, Node}()
    for node in reachable(values)
        if node.op === :select && get(chosen, node.args[2], nothing) === node
            replaced[node] = replaced[node.args[2]]
            continue
        end
        new = rebuild(node.graph, node, Node[replaced[x] for x in node.args])
        replaced[node] = haskey(chosen, node) ? select(flag, new, chosen[node].args[3]) : new
    end
    return Node[replaced[x] for x in values]
end

"Whether `node` takes a product that is not `needed` anyway. Less is not worth a branch."
function takes_a_product(node::Node, needed::Set{Node})::Bool
    return !(node in needed) && any(x -> is_costly(x) && !(x in needed), reachable([node]))
end

"""
One step as a StableHLO module. Its first function takes the input ports, in order, and then whether
this step is a run's last. It returns the new states and the outputs, in the order of their ports,
and then the number of the first check that failed, or 0. If one failed, the states are as they
were.
"""
function atomic_stablehlo(program::Program, options::PrintOptions)::String
    graph = isempty(roots(program)) ? Graph() : roots(program)[1].graph
    is_last, verdict = input(graph, Bool, Int[]), constant(graph, Int32, 0)
    for number in length(program.checks):-1:1
        verdict = select(program.checks[number].flag, verdict, constant(graph, Int32, number))
    end
    passed = apply(:equal, verdict, 0)
    inputs = filter(!is_output, program.ports)
    written = filter(port -> is_output(port) || port.role === :state, program.ports)
    always = Node[port.update for port in written if port.role !== :final]
    needed = Set{Node}(reachable(Node[always; verdict]))
    results = map(written) do port
        port.role === :state && return stored_if(passed, port)
        port.role === :final && takes_a_product(port.node, needed) || return port.node
        return when(is_last, port.node, constant(graph, port.node.type, 0, port.node.dims))
    end
    values = with_joined_norms(Node[results; verdict])
    if options.read_stored && !isempty(program.checks)
        values = decompose(has_stablehlo, Node[values; passed])
        values = reading_stored(pop!(values), values)
    end
    options.batch_twins && (values = with_batched_twins(decompose(has_stablehlo, values)))
    body = Body(Node[Node[port.node for port in inputs]; is_last], values)
    shapes = Shape[port.dims for port in inputs]
    append!(push!(shapes, Int[]), Shape[port.dims for port in written])
    return stablehlo(body, push!(shapes, Int[]), options)
end
