# The record that defines an operation, and the functions that make nodes by it.

"""
Everything that the compiler knows about one operation. The records are in `julia/src/operations`.

An operation with a `decomposition` is a *composite*. Enzyme always differentiates the
decomposition, and a back end runs it unless the record has a form for that back end.
"""
Base.@kwdef struct Operation
    "How many arguments it takes."
    arity::UnitRange{Int}
    "How many attributes it takes."
    attributes::UnitRange{Int} = 0:0
    "The element types that it works on."
    types::Vector{DataType} = ALL_TYPES
    "The names that its arguments may be given. Their positions in this list end its attributes."
    names::Vector{Symbol} = Symbol[]
    """
    The shape rule, `node -> (type, dims)`, or a vector of such pairs for several results. It throws
    unless the arguments and attributes are valid, so no other function of the record checks them.
    """
    shape::Function
    "`draft -> node`, which may simplify. Back ends rely on the normal form that it returns."
    build::Function = add
    "`(node, arrays...) -> array`: what it computes, in plain Julia. By default, its decomposition."
    reference::Union{Function, Nothing} = nothing
    "`node -> node`: the same value, made of simpler operations."
    decomposition::Union{Function, Nothing} = nothing
    "Whether to decompose it as soon as it is read from Python, which saves a pass over the graph."
    inline::Bool = false
    "`(printer, node) -> tensor`: its StableHLO."
    stablehlo::Union{Function, Nothing} = nothing
    "`node -> Bool`: whether to print this node by `stablehlo`, and not by its decomposition."
    prints::Function = Returns(true)
    "Native lowering: whether it is a step of the engine's fused elementwise loops."
    elementwise::Bool = false
    "Native lowering, `(lowering, node) -> view`, for an operation that only re-addresses memory."
    view::Union{Function, Nothing} = nothing
    "Native lowering, `(lowering, node) -> view`, for an operation that emits instructions."
    kernel::Union{Function, Nothing} = nothing
    "Whether gradients pass through it. They never pass through integers."
    differentiable::Bool = true
    "Whether skipping it is worth a branch in StableHLO."
    costly::Bool = false
    """
    What the tests are generated from. Each is `x -> node`, where `x(dims...)` gives a new input of
    the element type under test, and `x(type, dims...)` one of another type.
    """
    examples::Vector{Function} = Function[]
end

"Every operation, by name."
const OPERATIONS = Dict{Symbol, Operation}()

"An `arity` or a count of `attributes` with no upper limit."
at_least(count::Int)::UnitRange{Int} = count:(typemax(Int) - 1)

"Add an operation to `OPERATIONS`. The keywords are the fields of [`Operation`](@ref)."
function define(op::Symbol; @nospecialize(fields...))::Nothing
    haskey(OPERATIONS, op) && error("`$op` is defined twice")
    OPERATIONS[op] = Operation(; fields...)
    return nothing
end

"The record of an operation."
function operation(op::Symbol)::Operation
    return get(() -> throw(HotLoopError("There is no operation `$op`.")), OPERATIONS, op)
end
operation(node::Node)::Operation = operation(node.op)

"""
A node that is in no graph yet, for [`add`](@ref) or [`make`](@ref). Give `type` and `dims` only
where they are parameters of the operation, as for a conversion or a reshape.
"""
function draft(
    op::Symbol,
    args::Vector{Node};
    graph::Graph = args[1].graph,
    type::DataType = Nothing,
    dims::Shape = Int[],
    attrs::Vector{Int} = Int[],
    @nospecialize(value = nothing),
)::Node
    return Node(graph, 0, op, args, type, dims, attrs, value, ONE_RESULT)
end

"""
    @require node valid reason

Throw a `HotLoopError` unless `valid`. The `reason` continues a sentence that starts with the name
of the node's operation, and is only formatted if it is needed.
"""
macro require(node, valid, reason)
    return :($(esc(valid)) || refuse($(esc(node)), $(esc(reason))))
end

@noinline refuse(node::Node, reason::String) = throw(HotLoopError("`$(node.op)` $reason."))

"The most axes that an array may have."
const MAX_RANK = 128

"The most elements that an array may have. No count of bytes or offset can then overflow."
const MAX_ELEMENTS = 2^44

function check_size(dims::Shape)::Nothing
    if length(dims) > MAX_RANK
        throw(HotLoopError("An array has $(length(dims)) axes, but the most is $MAX_RANK."))
    elseif any(<(1), dims)
        throw(HotLoopError("An array has size $(Tuple(dims)), but every axis needs an element."))
    elseif prod(float, dims; init = 1.0) > MAX_ELEMENTS
        throw(HotLoopError("An array of size $(Tuple(dims)) is too large for any memory."))
    end
    return nothing
end

"Refuse a node that has `count` arguments or attributes, unless that is `allowed`."
function check_count(node::Node, kind::String, count::Int, allowed::UnitRange{Int})::Nothing
    count in allowed && return nothing
    low, high = first(allowed), last(allowed)
    wanted = low == high ? "$low" : allowed == at_least(low) ? "at least $low" : "$low to $high"
    return refuse(node, "takes $wanted $kind, not $count")
end

"Check a node or a draft against its record, and return what its shape rule gives."
function infer(node::Node)::Union{ArrayType, Vector{ArrayType}}
    (; arity, attributes, shape), (; args, attrs) = operation(node), node
    check_count(node, "arguments", length(args), arity)
    check_count(node, "attributes", length(attrs), attributes)
    for arg in args
        arg.graph === node.graph || throw(HotLoopError(FOREIGN_VALUE))
        @require node is_tuple(arg) == (node.op === :result) "can't take $arg"
    end
    check_size(node.dims)
    found = shape(node)::Union{ArrayType, Vector{ArrayType}}
    found isa ArrayType && return checked_type(node, found)
    return ArrayType[checked_type(node, x) for x in found]
end

const FOREIGN_VALUE = "A traced value was kept from another compilation and used in this one."

function checked_type(node::Node, (type, dims)::ArrayType)::ArrayType
    @require node type in ELEMENT_TYPES "can't give an array of $type"
    check_size(dims)
    return type, trimmed(dims)
end

"For a shape rule: the one element type of `args`, which must be among the operation's `types`."
function common_type(node::Node, args::Vector{Node} = node.args)::DataType
    type = args[1].type
    valid = type in operation(node).types && all(arg -> arg.type === type, args)
    @require node valid "is not defined for $(join((arg.type for arg in args), " and "))"
    return type
end

"Check a [`draft`](@ref) and put it in its graph as it stands. Constructors end with this."
function add(node::Node)::Node
    (; graph, op, args, attrs, value), found = node, infer(node)
    found isa ArrayType && return intern(graph, op, args, found[1], found[2], attrs, value)
    return intern(graph, op, args, Tuple, Int[], attrs, value, found)
end

"""
Check a [`draft`](@ref), and build it with its operation's simplifications.

    make(draft(:softmax, [x]; attrs = [1]))
"""
function make(node::Node)::Node
    infer(node)
    return operation(node).build(node)
end
