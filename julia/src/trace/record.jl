# Recording a step: its arguments become ports, it runs on traced values, and its results become the
# program's updates and outputs.

"""
Whether a leaf is fixed when a function is compiled, as a symbol or a function is, and has no port.
"""
function is_static(@nospecialize(x))::Bool
    return x isa Union{Nothing, Symbol, String, Function, Type, Val} ||
        (is_struct(x) && !is_data(x))
end

function spec_of(path::String, @nospecialize(x))::ArraySpec
    x isa ArraySpec && return x
    x isa CounterRNG && return ArraySpec(Int64, [2])
    if !(x isa Real || x isa AbstractArray{<:Real})
        advice = "Pass real numbers and arrays, in tuples, vectors, dictionaries or structs."
        throw(HotLoopError("$path is a $(typeof(x)). $advice"))
    end
    isempty(x) && throw(HotLoopError("$path is empty."))
    return ArraySpec(IR.explaining(() -> element_type(eltype(x)), () -> path), shape(x))
end

"Add a port for each leaf, and return the tree with traced leaves."
function traced_inputs!(ports::Vector{Port}, values::Vector{Any}, role::Symbol, @nospecialize(tree))
    return map_paths(String(role), Any[tree], :exact) do path, leaf
        is_static(leaf) && return leaf
        spec = spec_of(path, leaf)
        node = IR.input(current_trace().graph, spec.type, spec.dims)
        value = traced(node, spec.dims)
        push!(ports, Port(path, leaf isa CounterRNG ? :state : role, spec.dims, node))
        push!(values, leaf isa CounterRNG ? CounterRNG(value, 0) : value)
        return values[end]
    end
end

"The entry of what each input holds after the step. `values` are the inputs' traced values."
function updates_of(t::Trace, values::Vector{Any}, @nospecialize(old), @nospecialize(new))::Vector{
    Id,
}
    updates = Dict{Id, Id}()
    map_paths("state", Any[old, new], :none) do path, before, after
        before isa Traced || return nothing
        type = type_of(t, before.id)
        return updates[before.id] = matching_id(t, "The new $path", after, type, shape(before))
    end
    require_settings(settings_of("state", old), "state", new)
    after(x) = x isa CounterRNG ? id_of(t, x.words .+ [0, x.pending]) : get(updates, x.id, x.id)
    return Id[after(x) for x in values]
end

"""
    record(step, state, batch, hyper) -> (program, outputs)

Trace `step(state, batch, hyper) -> (new_state, outputs)`. The program's ports are the leaves of the
three arguments and then of the outputs, in order. The second result is the outputs' tree, each
of whose leaves has a port unless it is static.
"""
function record(
    @nospecialize(step),
    @nospecialize(state),
    @nospecialize(batch),
    @nospecialize(hyper),
)
    trees = Any[state, batch, hyper]
    return tracing(Call(record_step, Any[step, trees]), IR.Graph())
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
    t, paths, results = current_trace(), String[], Any[]
    outputs = map_paths("output", Any[result[2]]) do path, leaf
        is_static(leaf) || (push!(paths, path); push!(results, leaf))
        return leaf
    end
    ids = Id[whole_id(t, x) for x in results]
    updates, checks = updates_of(t, values, args[1], result[1]), merged_checks!(t, t.checks)
    nodes = nodes_at(t, Id[updates; ids; Id[flag for (flag, _) in checks]])
    ports = Port[Port(p.name, p.role, p.dims, p.node, popfirst!(nodes)) for p in ports]
    for (path, id, value) in zip(paths, ids, results)
        role = is_named(t, id, :last_step) ? :final : :output
        push!(ports, Port(path, role, shape(value), popfirst!(nodes)))
    end
    flags = IR.Check[IR.Check(flag, message) for (flag, (_, message)) in zip(nodes, checks)]
    return Program(ports, unique!(check -> check.flag, flags)), outputs
end
