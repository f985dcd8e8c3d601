# Recording a step: its arguments become ports, it runs on traced values, and its results become the
# program's updates and outputs.

"""
Whether a leaf is fixed when a function is compiled, as a symbol or a function is, and has no port.
"""
is_static(@nospecialize(x))::Bool = x isa Union{Nothing, Symbol, String, Function, Type, Val}

function spec_of(path::String, @nospecialize(x))::ArraySpec
    x isa ArraySpec && return x
    x isa CounterRNG && return ArraySpec(Int64, [2])
    if !(x isa Real || x isa AbstractArray{<:Real})
        advice = "Pass arrays and numbers, in tuples, named tuples or vectors."
        throw(HotLoopError("$path is a $(typeof(x)). $advice"))
    end
    isempty(x) && throw(HotLoopError("$path is empty."))
    return ArraySpec(element_type(eltype(x)), shape(x))
end

"Add a port for each leaf, and return the tree with traced leaves."
function traced_inputs!(ports::Vector{Port}, values::Vector{Any}, role::Symbol, @nospecialize(tree))
    return map_paths(String(role), Any[tree]) do path, leaf
        is_static(leaf) && return leaf
        spec = spec_of(path, leaf)
        node = IR.input(current_trace().graph, spec.type, spec.dims)
        value = traced(node, spec.dims)
        push!(ports, Port(path, leaf isa CounterRNG ? :state : role, spec.dims, node))
        push!(values, leaf isa CounterRNG ? CounterRNG(value, 0) : value)
        return values[end]
    end
end

function with_updates(
    ports::Vector{Port},
    values::Vector{Any},
    @nospecialize(old),
    @nospecialize(new),
)::Vector{Port}
    updates = Dict{String, Node}()
    map_paths("state", Any[old, new]) do path, before, after
        before isa Traced || return nothing
        updates[path] = matching_node("The new $path", after, before.node.type, shape(before))
    end
    for (port, rng) in zip(ports, values)
        rng isa CounterRNG && (updates[port.name] = node_of(rng.words .+ [0, rng.pending]))
    end
    return Port[Port(p.name, p.role, p.dims, p.node, get(updates, p.name, p.node)) for p in ports]
end

function call_traced(@nospecialize(step), args::Vector{Any})
    try
        return step(args...)
    catch error
        message = explanation(error)
        message === nothing ? rethrow() : throw(HotLoopError(message))
    end
end

"What Julia's own error means, if a traced number caused it."
function explanation(@nospecialize(error))::Union{String, Nothing}
    if error isa TypeError && error.got isa TracedNumber
        error.expected === Bool &&
            return "The function needs the value of a traced number, as `if`, `&&` and `?:` do, " *
                "but it is not known until the function runs. Use `ifelse`, `&`, `|` or `when`."
        return "A traced number can't be stored as a $(error.expected), in an ordinary array or " *
            "a typed field: it is not known until the function runs. Make a new array, as in " *
            "`x = x .+ y`, and don't fill one in place."
    elseif error isa MethodError && any(arg -> arg isa TracedNumber, error.args)
        types = join((arg isa Traced ? repr(arg) : typeof(arg) for arg in error.args), ", ")
        return "`$(error.f)($types)` can't be traced. If the function is your own, let it take " *
            "any `Real`. Otherwise write it with operations that docs/guides/julia.md lists."
    end
    return nothing
end

"""
    record(step, state, batch, hyper) -> (program, outputs)

Trace `step(state, batch, hyper) -> (new_state, outputs)`. The program's ports are the leaves of the
three arguments and then of the outputs, in order. The second result is the outputs' tree, with a
port in place of each leaf.
"""
function record(
    @nospecialize(step),
    @nospecialize(state),
    @nospecialize(batch),
    @nospecialize(hyper),
)
    trees = Any[state, batch, hyper]
    return tracing(() -> record_step(step, trees), IR.Graph())
end

function record_step(@nospecialize(step), trees::Vector{Any})
    ports, values = Port[], Any[]
    args = Any[
        traced_inputs!(ports, values, role, tree)
        for (role, tree) in zip((:state, :data, :hyper), trees)
    ]
    result = call_traced(step, args)
    if !(result isa Tuple && length(result) == 2)
        throw(HotLoopError("A step must return `(new_state, outputs)`, not $(summary(result))."))
    end
    all_ports = with_updates(ports, values, args[1], result[1])
    outputs = map_paths("output", Any[result[2]]) do path, leaf
        role, value = leaf isa LastStep ? (:final, leaf.value) : (:output, leaf)
        is_static(value) && return value
        node = node_of(value isa AbstractArray ? Broadcast.broadcastable(value) : value)
        push!(all_ports, Port(path, role, shape(value), node))
        return all_ports[end]
    end
    return Program(all_ports, current_trace().checks), outputs
end
