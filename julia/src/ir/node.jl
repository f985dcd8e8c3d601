const ELEMENT_TYPES = (Bool, Int32, Int64, Float32, Float64)

const Shape = Vector{Int}

"An array's element type and shape."
const ArrayType = Tuple{DataType, Shape}

struct NodeTable{N}
    nodes::Dict{Tuple{Symbol, DataType, Vector{Int}}, N}
end

"""
One operation on its arguments. Nodes never change, and a node's `id` is greater than its
arguments'.

Most nodes stand for one array. A node with several results has the type `Tuple`, lists them in
`results`, and is read only through [`result`](@ref) nodes.
"""
mutable struct Node
    const graph::NodeTable{Node}
    const id::Int
    const op::Symbol
    const args::Vector{Node}
    const type::DataType
    const dims::Shape
    # The operation's static parameters, such as axes.
    const attrs::Vector{Int}
    # What integers can't hold, such as a constant's elements or a loop's body.
    const value::Any
    const results::Vector{ArrayType}
end

const ONE_RESULT = ArrayType[]

"The nodes made so far. Equal operations on equal arguments are one node (hash consing)."
const Graph = NodeTable{Node}

Graph() = Graph(Dict{Tuple{Symbol, DataType, Vector{Int}}, Node}())

"A function, in a graph of its own. Its parameters are `:input` nodes."
struct Body
    parameters::Vector{Node}
    results::Vector{Node}
end

Base.hash(node::Node, seed::UInt) = hash(node.id, seed)
Base.length(node::Node) = prod(node.dims)
Base.size(node::Node, axis::Int) = extent(node.dims, axis)

function Base.show(io::IO, node::Node)
    return print(io, "%", node.id, " = ", node.op, "::", node.type, Tuple(node.dims))
end

extent(dims::Shape, axis::Int)::Int = axis <= length(dims) ? dims[axis] : 1
at_rank(dims::Shape, rank::Int)::Shape = Int[extent(dims, axis) for axis in 1:rank]
trimmed(dims::Shape)::Shape = dims[1:something(findlast(!=(1), dims), 0)]
array_type(node::Node)::ArrayType = (node.type, node.dims)
is_float(node::Node)::Bool = node.type === Float32 || node.type === Float64
is_tuple(node::Node)::Bool = node.type === Tuple

"Find or add a node, with no checks and no simplification. Use [`add`](@ref) or [`make`](@ref)."
function intern(
    graph::Graph,
    op::Symbol,
    args::Vector{Node},
    type::DataType,
    dims::Shape,
    attrs::Vector{Int} = Int[],
    @nospecialize(value = nothing),
    results::Vector{ArrayType} = ONE_RESULT,
)::Node
    dims = trimmed(dims)
    key = Int[length(args); length(dims); Int[arg.id for arg in args]; dims; attrs]
    found = get(graph.nodes, (op, type, key), nothing)
    found === nothing || return found
    node = Node(graph, length(graph.nodes) + 1, op, args, type, dims, attrs, value, results)
    return graph.nodes[(op, type, key)] = node
end

const SERIALS = Threads.Atomic{Int}(0)

"""
An attribute that no other node has. It keeps apart nodes that differ only in their `value` or their
identity, and stays with a node when a pass rebuilds it.
"""
serial()::Vector{Int} = [Threads.atomic_add!(SERIALS, 1)]

"A new graph input."
function input(graph::Graph, type::DataType, dims::Shape)::Node
    return add(draft(:input, Node[]; graph, type, dims, attrs = serial()))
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

"A constant that holds a copy of `values`."
function constant(graph::Graph, @nospecialize(values::Array))::Node
    length(values) == 1 && return constant(graph, eltype(values), first(values))
    return add(draft(:array, Node[]; graph, attrs = serial(), value = copy(values)))
end

"`0, 1, 2, …` in memory order."
function iota(graph::Graph, dims::Shape)::Node
    return prod(dims) == 1 ? constant(graph, Int64, 0) : add(draft(:iota, Node[]; graph, dims))
end

"One node whose results are `values`. A pass puts it in place of a node with several results."
tuple_of(values::Vector{Node})::Node = add(draft(:tuple, values))

"Result number `index` of a node that has several."
function result(node::Node, index::Int)::Node
    return node.op === :tuple ? node.args[index] : add(draft(:result, Node[node]; attrs = [index]))
end

"All the results of a node that has several."
results_of(node::Node)::Vector{Node} = Node[result(node, i) for i in eachindex(node.results)]

unbroadcast(node::Node)::Node = node.op === :broadcast ? node.args[1] : node
unreshaped(node::Node)::Node = node.op === :reshape ? node.args[1] : node

"Whether every element is known to equal `value`."
function is_constant(node::Node, value::Int)::Bool
    source = unbroadcast(node)
    return source.op === :constant && (source.value == value)::Bool
end
