# Programs that Python builds from primitive operations, in `hotloop/_fuse/graph`.
#
# `nodes` has a line `op type;args;dims;attrs;names` for each node, and `ports` a line
# `role node update;dims` for each port. `checks` lists nodes. Nodes count from 1, and axes are
# column-major. Ports and checks are named by their numbers, so no text of a user's comes here.

const ELEMENTS = Dict{String, DataType}(
    lowercase(string(type)) => type
    for type in IR.ELEMENT_TYPES
)

"One line of `nodes`."
struct Primitive
    op::Symbol
    type::DataType
    args::Vector{IR.Node}
    dims::IR.Shape
    attrs::Vector{Int}
    "An optimiser's name for each argument."
    names::Vector{Symbol}
end

integers(text::AbstractString)::Vector{Int} = Int[parse(Int, word) for word in split(text)]

function layout_node(p::Primitive)::IR.Node
    (; op, args, dims, attrs) = p
    op === :broadcast && return IR.broadcast_to(args[1], dims)
    op === :reshape && return IR.reshape_to(args[1], dims)
    op === :permute && return IR.permute(args[1], attrs)
    op === :slice && return IR.slice(args[1], attrs[1:2:end], attrs[2:2:end], dims)
    op === :pad && return IR.pad(args[1], attrs[1:2:end], attrs[2:2:end], dims)
    op === :concatenate && return IR.concatenate(args, attrs[1])
    throw(HotLoopError("There is no primitive `$op`."))
end

function primitive_node(graph::IR.Graph, p::Primitive)::IR.Node
    (; op, type, args, dims, attrs) = p
    haskey(IR.OPERATIONS, op) && return IR.apply(op, args)
    haskey(IR.REDUCTIONS, op) && return IR.reduce_along(op, args[1], attrs)
    haskey(IR.SCANS, op) && return IR.scan(op, args[1])
    op === :input && return IR.input(graph, type, dims)
    op === :iota && return IR.iota(graph, dims)
    op === :select && return IR.select(args[1], args[2], args[3])
    op === :convert && return IR.convert_to(args[1], type)
    op === :matmul && return IR.matmul(args[1], args[2])
    op === :gather && return IR.gather(args[1], args[2])
    op in (:scatter, :scatter_add) && return IR.scatter(op, args[1], args[2], args[3])
    op === :first_position && return IR.first_position(args[1])
    op === :argsort && return IR.argsort(args[1], attrs[1] == 1)
    op === :uniform && return Tracer.node_of(Tracer.uniform(type, Tracer.number(args[1])))
    op === :normal && return Tracer.node_of(Tracer.normal(type, Tracer.number(args[1])))
    if op === :constant
        value = type in IR.FLOATS ? reinterpret(Float64, attrs[1]) : attrs[1]
        return IR.constant(graph, type, value)
    elseif op === :bits
        rng = CounterRNG(Tracer.traced(args[1], [2]), attrs[1])
        return IR.reshape_to(Tracer.node_of(Tracer.random_bits(rng, (prod(dims),))), dims)
    end
    return layout_node(p)
end

function read_nodes(graph::IR.Graph, text::String)::Vector{IR.Node}
    nodes, stepped = IR.Node[], Dict{Int, Vector{IR.Node}}()
    for line in split(text, '\n'; keepempty = false)
        head, args, dims, attrs, names = split(line, ';')
        op, type = split(head)
        p = Primitive(
            Symbol(op),
            ELEMENTS[type],
            nodes[integers(args)],
            integers(dims),
            integers(attrs),
            Symbol[Symbol(name) for name in split(names)]
        )
        node = if haskey(GRAPH_OPTIMISERS, p.op)
            stepped[length(nodes) + 1] = optimiser_step(p)
            stepped[length(nodes) + 1][1]
        elseif p.op === :slot
            stepped[integers(args)[1]][1 + p.attrs[1]]
        else
            primitive_node(graph, p)
        end
        if node.type !== p.type || node.dims != IR.trimmed(p.dims)
            throw(HotLoopError("`$line` gives $node. This is a fault in hotloop."))
        end
        push!(nodes, node)
    end
    return nodes
end

function graph_program(options::Options)::Program
    # The tracer's own checks are dropped: Python makes those that it needs, and an id of -1 in a
    # sparse gradient stands for no row.
    trace = Tracer.Trace(IR.Graph(), IR.Check[], IR.Node[], Ref(0))
    nodes = task_local_storage(Tracer.Trace, trace) do
        read_nodes(trace.graph, options["nodes"]::String)
    end
    ports, checks = IR.Port[], IR.Check[]
    for line in split(options["ports"]::String, '\n'; keepempty = false)
        head, dims = split(line, ';')
        role, node, update = split(head)
        values = nodes[parse(Int, node)], nodes[parse(Int, update)]
        push!(ports, IR.Port(string(length(ports)), Symbol(role), integers(dims), values...))
    end
    for flag in options["checks"]
        push!(checks, IR.Check(nodes[flag::Int], string(length(checks))))
    end
    return Program(ports, checks)
end
