# Traced values. Each wraps a node of the graph that the current task is recording into.

"What one compilation has recorded so far."
struct Trace
    graph::IR.Graph
    checks::Vector{IR.Check}
    "The flags of the `when` blocks that are open."
    conditions::Vector{Node}
    "Which of `:broadcast`, `:loop` and `:gradient` enclose what is being traced, outermost first."
    scopes::Vector{Symbol}
end

"Call `f` with a new trace that records into `graph`."
function tracing(@nospecialize(f), graph::IR.Graph)
    return task_local_storage(f, Trace, Trace(graph, IR.Check[], Node[], Symbol[]))
end

"Call `f` inside one more of the trace's `scopes`."
function within(@nospecialize(f), scope::Symbol)
    scopes = push!(current_trace().scopes, scope)
    try
        return f()
    finally
        pop!(scopes)
    end
end

is_tracing()::Bool = haskey(task_local_storage(), Trace)

function current_trace()::Trace
    is_tracing() ||
        throw(HotLoopError("A traced value was used outside the function being compiled."))
    return task_local_storage(Trace)
end

"""
A symbolic number. Inside a broadcast it stands for every element at once, which is how any scalar
function of the user's can be broadcast.
"""
struct TracedNumber{T} <: Real
    node::Node
    TracedNumber{T}(node::Node) where {T} = new{T}(node)
end

"A symbolic array. It can't be changed in place."
struct TracedArray{T, N} <: AbstractArray{TracedNumber{T}, N}
    node::Node
    dims::NTuple{N, Int}
end

const Traced = Union{TracedNumber, TracedArray}

Base.size(x::TracedArray) = x.dims
Base.show(io::IO, x::TracedNumber{T}) where {T} = print(io, "traced ", T)
Base.show(io::IO, x::TracedArray{T}) where {T} = print(io, "traced ", T, " array of size ", x.dims)
Base.show(io::IO, ::MIME"text/plain", x::TracedArray) = show(io, x)

shape(@nospecialize(x))::Shape = collect(Int, size(x))

number(node::Node) = TracedNumber{node.type}(node)

"A node as a number, or as an array of size `dims`."
function traced(node::Node, dims::Shape)
    isempty(dims) && return number(node)
    return TracedArray{node.type, length(dims)}(IR.reshape_to(node, dims), Tuple(dims))
end

"Refuse a number that stands for every element of a broadcast, where just one is needed."
function require_single(@nospecialize(x))::Nothing
    x isa TracedNumber && length(x.node) > 1 || return nothing
    message = "A function that is broadcast or mapped over a traced array can only compute " *
        "numbers from its elements. Use whole arrays for the rest, as in `table[ids]` or " *
        "`sum(x .* y'; dims = 1)`."
    throw(HotLoopError(message))
end

"The type that a program holds values of type `type` in."
function element_type(@nospecialize(type::Type))::DataType
    type in IR.ELEMENT_TYPES && return type
    type <: TracedNumber && isconcretetype(type) && return type.parameters[1]
    type <: Union{Int8, Int16, UInt8, UInt16, UInt32} && return Int64
    type <: Union{AbstractIrrational, Rational} && return Float64
    throw(HotLoopError("$type can't be traced. Use Float32, Float64, Int32, Int64 or Bool."))
end

"The node of a traced value. An ordinary number or array becomes a constant."
function node_of(@nospecialize(x))::Node
    graph = current_trace().graph
    if x isa Traced
        x.node.graph === graph && return x.node
        throw(HotLoopError(IR.FOREIGN_VALUE))
    end
    x isa Real && return IR.constant(graph, element_type(typeof(x)), x)
    x isa AbstractArray || throw(HotLoopError("A $(typeof(x)) is neither a number nor an array."))
    isempty(x) && throw(HotLoopError("Empty arrays can't be traced."))
    if any(element -> element isa TracedNumber, x)
        foreach(require_single, x)
        return IR.reshape_to(IR.concatenate(promoted(vec(collect(Any, x))), 1), shape(x))
    end
    return IR.constant(graph, Array{element_type(eltype(x))}(x))
end

"The nodes of `values`, converted to one element type."
function promoted(values::Vector{Any})::Vector{Node}
    nodes = Node[node_of(value) for value in values]
    type = reduce(promote_type, DataType[node.type for node in nodes])
    return Node[IR.convert_to(node, type) for node in nodes]
end
