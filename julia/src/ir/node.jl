const ELEMENT_TYPES = (Bool, Int32, Int64, Float32, Float64)

const Shape = Vector{Int}

struct NodeTable{N}
    nodes::Dict{Tuple{Symbol, DataType, Vector{Int}}, N}
end

"One value of a graph. Nodes never change, and a node's `id` is greater than its arguments'."
mutable struct Node
    const graph::NodeTable{Node}
    const id::Int
    const op::Symbol
    const args::Vector{Node}
    const type::DataType
    const dims::Shape
    const attrs::Vector{Int}
    const value::Any
end

"The nodes made so far. Equal operations on equal arguments are one node."
const Graph = NodeTable{Node}

Graph() = Graph(Dict{Tuple{Symbol, DataType, Vector{Int}}, Node}())

Base.hash(node::Node, seed::UInt) = hash(node.id, seed)
Base.length(node::Node) = prod(node.dims)
Base.size(node::Node, axis::Int) = extent(node.dims, axis)

function Base.show(io::IO, node::Node)
    return print(io, "%", node.id, " = ", node.op, "::", node.type, Tuple(node.dims))
end

extent(dims::Shape, axis::Int)::Int = axis <= length(dims) ? dims[axis] : 1
at_rank(dims::Shape, rank::Int)::Shape = Int[extent(dims, axis) for axis in 1:rank]
trimmed(dims::Shape)::Shape = dims[1:something(findlast(!=(1), dims), 0)]
is_float(node::Node)::Bool = node.type === Float32 || node.type === Float64

"Find or add a node, with no checks and no simplification."
function intern(
    graph::Graph,
    op::Symbol,
    args::Vector{Node},
    type::DataType,
    dims::Shape,
    attrs::Vector{Int} = Int[],
    @nospecialize(value = nothing),
)::Node
    if any(arg -> arg.graph !== graph, args)
        throw(HotLoopError(
            "A traced value was kept from another compilation and used in this one.",
        ))
    end
    dims = trimmed(dims)
    key = Int[length(args); length(dims); Int[arg.id for arg in args]; dims; attrs]
    found = get(graph.nodes, (op, type, key), nothing)
    found === nothing || return found
    node = Node(graph, length(graph.nodes) + 1, op, args, type, dims, attrs, value)
    return graph.nodes[(op, type, key)] = node
end

"An attribute that makes a node distinct from every other."
serial(graph::Graph)::Vector{Int} = [length(graph.nodes)]

function input(graph::Graph, type::DataType, dims::Shape)::Node
    return intern(graph, :input, Node[], type, dims, serial(graph))
end

"A constant with every element equal to `value`."
function constant(
    graph::Graph,
    type::DataType,
    @nospecialize(value::Real),
    dims::Shape = Int[],
)::Node
    number = convert(type, value)
    bits = number isa AbstractFloat ?
        reinterpret(Int64, Float64(number)::Float64) :
        Int64(number)::Int64
    return broadcast_to(intern(graph, :constant, Node[], type, Int[], [bits], number), dims)
end

function constant(graph::Graph, @nospecialize(values::Array))::Node
    dims = collect(Int, size(values))
    length(values) == 1 && return constant(graph, eltype(values), first(values))
    return intern(graph, :array, Node[], eltype(values), dims, serial(graph), copy(values))
end

"`0, 1, 2, …` in memory order."
iota(graph::Graph, dims::Shape)::Node = prod(dims) == 1 ?
    constant(graph, Int64, 0) :
    intern(graph, :iota, Node[], Int64, dims)

unbroadcast(node::Node)::Node = node.op === :broadcast ? node.args[1] : node

"Whether every element is known to equal `value`."
function is_constant(node::Node, value::Int)::Bool
    source = unbroadcast(node)
    return source.op === :constant && (source.value == value)::Bool
end
