# The verifier. Kernels work on raw pointers and check nothing, so a graph is safe to run only if
# each node obeys its record in `OPERATIONS`. Every node is visited once, and every body once
# however many nodes share it, so the time is linear in the graph's size.

"The bodies that have been verified already, by their vectors of results."
const Verified = Base.IdSet{Vector{Node}}

"Check one node against its arguments and its record."
function verify_node(node::Node)::Nothing
    @require node all(arg -> arg.id < node.id, node.args) "comes before one of its arguments"
    found = infer(node)
    declared = is_tuple(node) ? node.results : array_type(node)
    @require node found == declared "should give $found, not $declared"
    # Back ends rely on what constructors guarantee, such as that a reduction's axes are neighbours.
    @require node operation(node).build(node) === node "is not in its normal form"
    return nothing
end

"Call `f`. If it refuses a graph, start the message with `place()`."
function explaining(@nospecialize(f), @nospecialize(place))
    try
        return f()
    catch error
        error isa Union{HotLoopError, DimensionMismatch} || rethrow()
        reason = error isa HotLoopError ? error.message : uppercasefirst(error.msg) * "."
        throw(HotLoopError("$(place()): $reason"))
    end
end

"""
    verify(roots) -> inputs
    verify(body)
    verify(program)

Throw a `HotLoopError` that names the first invalid node or port, if there is one.
"""
function verify(roots::Vector{Node}, verified::Verified = Verified())::Vector{Node}
    seen, stack, inputs = Set{Node}(), copy(roots), Node[]
    if any(root -> is_tuple(root) || root.graph !== roots[1].graph, roots)
        throw(HotLoopError("The roots of a graph must be arrays of that one graph."))
    end
    while !isempty(stack)
        node = pop!(stack)
        node in seen && continue
        push!(seen, node)
        explaining(() -> "Invalid node $node") do
            verify_node(node)
            node.value isa Union{Loop, Objective} && verify(node.value.body, verified)
        end
        node.op === :input && push!(inputs, node)
        append!(stack, node.args)
    end
    return inputs
end

function verify(body::Body, verified::Verified = Verified())::Nothing
    body.results in verified && return nothing
    push!(verified, body.results)
    if !allunique(body.parameters) || any(x -> x.op !== :input, body.parameters)
        throw(HotLoopError("Each parameter or input port needs an `input` node of its own."))
    end
    unbound = setdiff(verify(Node[body.parameters; body.results], verified), body.parameters)
    isempty(unbound) || throw(HotLoopError("No parameter or port gives a value to $(unbound[1])."))
    return nothing
end

"What is wrong with a port, or `nothing`."
function port_fault(port::Port)::Union{String, Nothing}
    (; role, dims, node, update) = port
    role in ROLES || return "has the role `$role`, which is none of $ROLES"
    trimmed(dims) == node.dims || return "has size $(Tuple(dims)), but holds $node"
    array_type(update) == array_type(node) || return "holds $node, but is updated with $update"
    return role === :state || update === node ? nothing : "is updated, but is no state"
end

function verify(program::Program)::Nothing
    for port in program.ports
        fault = port_fault(port)
        fault === nothing || throw(HotLoopError("The port $(port.name) $fault."))
    end
    for (; flag) in program.checks
        is_flag = array_type(flag) == (Bool, Int[])
        is_flag || throw(HotLoopError("A check needs one Bool, not $flag."))
    end
    inputs = Node[port.node for port in program.ports if !is_output(port)]
    return verify(Body(inputs, roots(program)))
end

"Whether to verify after every pass. The tests set `HOTLOOP_VERIFY=1`."
verifies_passes()::Bool = get(ENV, "HOTLOOP_VERIFY", "0") == "1"

"Return `new`, the roots that `pass` made of `old`. If passes are verified, check them first."
function after_pass(@nospecialize(pass), old::Vector{Node}, new::Vector{Node})::Vector{Node}
    verifies_passes() || return new
    explaining(() -> "After the pass $pass") do
        verify(new)
        keeps_types = map(array_type, new) == map(array_type, old)
        keeps_types || throw(HotLoopError("A root changed its type or size."))
    end
    return new
end
