"""
    stop_gradient(x)

`x`, an array or a tree of them, as a constant to every gradient.

    gradient(x -> x * stop_gradient(x), 3.0)  # 3.0
"""
function stop_gradient(@nospecialize(tree))
    return map_leaves(stopped, tree)
end
stop_gradient(x::TracedNumber) = stopped(x)

stopped(@nospecialize(x)) = x
stopped(x::Union{TracedFloat, AbstractArray{<:TracedFloat}}) = applied_to(
    IR.stop_gradient,
    :stop,
    NONE,
    x,
)

"How `value_and_gradient` runs outside a trace. The package's top level gives it its method."
function eager_value_and_gradient end

"Whether a leaf of a gradient's argument is one to differentiate by."
is_variable(@nospecialize(x))::Bool = x isa Union{AbstractFloat, AbstractArray{<:AbstractFloat}}

"The leaves of `args` to differentiate by. Each argument must have some."
function variables_of(args::Arguments)::Vector{Any}
    found = Any[]
    for (name, arg) in zip(args.names, args.values)
        count, other = length(found), Ref{Any}(nothing)
        map_paths(name, Any[arg], :none) do path, leaf
            is_static(leaf) || spec_of(path, leaf)
            return is_variable(leaf) ? push!(found, leaf) : (other[] = leaf)
        end
        if length(found) == count && other[] !== nothing
            kind = other[] isa Union{Real, AbstractArray} ?
                element_type(eltype(other[])) :
                typeof(other[])
            throw(HotLoopError("$name holds $kind, which has no gradient. Capture it instead."))
        end
    end
    return found
end

"`args` with each variable replaced by the next of `values`, and each other leaf by `rest(leaf)`."
function with_variables!(values::Vector{Any}, args::Arguments, @nospecialize(rest))::Vector{Any}
    replaced(_, @nospecialize(leaf)) = is_variable(leaf) ? popfirst!(values) : rest(leaf)
    return map_paths(replaced, "", Any[args], :exact).values
end

"The number to differentiate, of what a function returned."
function loss_in(@nospecialize(value))
    loss = value isa Union{Tuple, NamedTuple} && !isempty(value) ? first(value) : value
    loss isa AbstractFloat && return loss
    what = loss isa Traced ? repr(loss) : summary(loss)
    throw(HotLoopError("A gradient needs a function that returns one float, not $what."))
end

"`f(args...)` and its gradient in `variables`, which stand in for the floats of `args`."
function record_gradient(@nospecialize(f), args::Arguments, variables::Vector{Any})
    t, shapes = current_trace(), Shape[shape(x) for x in variables]
    marked = map(IR.variable, nodes_at(t, Id[whole_id(t, x) for x in variables]))
    as_values(nodes::Vector{Node}) = Any[traced(x, dims) for (x, dims) in zip(nodes, shapes)]
    inputs, limit = with_variables!(as_values(marked), args, identity), t.limit
    t.limit = min(limit, t.lowered + MAX_DIFFERENTIATED)
    try
        value = within(Call(f, inputs), :gradient)
        loss = nodes_at(t, Id[whole_id(t, loss_in(value))])[1]
        grads = with_variables!(as_values(IR.gradients(loss, marked)), args, Returns(nothing))
        return value, length(grads) == 1 ? grads[1] : Tuple(grads)
    finally
        t.limit = limit
    end
end

"""
    value_and_gradient(f, xs...; backend = :auto) -> (f(xs...), gradient)

`f(x)` and Enzyme's gradient of it, which has the structure of `x`: a floating-point array or
number, or a tree of them. With several arguments, the gradient is a tuple with one for each. `f`
returns a number, or a tuple whose first element is that number.

Outside [`compile`](@ref) or [`compile_loop`](@ref), each call traces `f` anew, so it sees what `f`
captures as it is now. It compiles only if `f` does something new.

With Enzyme.jl loaded, that differentiates an `f` which can't be traced. `backend = :trace` or
`:enzyme` chooses one of the two outright.

    value_and_gradient(x -> sum(abs2, x), [1.0, 2.0])  # (5.0, [2.0, 4.0])
"""
Base.@nospecializeinfer function value_and_gradient(
    @nospecialize(f),
    @nospecialize(x),
    @nospecialize(xs...);
    backend::Symbol = :auto,
)
    backend in (:auto, :trace, :enzyme) ||
        throw(HotLoopError("backend is :$backend, but it must be :auto, :trace or :enzyme."))
    args = Arguments((x, xs...))
    is_tracing() || return eager_value_and_gradient(f, args, backend)
    backend === :enzyme && throw(HotLoopError("Enzyme.jl can't be used inside a traced function."))
    return record_gradient(f, args, variables_of(args))
end

"""
    gradient(f, xs...; backend = :auto)

Enzyme's gradient of `f` at `xs`: the second result of [`value_and_gradient`](@ref).

    gradient(p -> p.a * p.b, (; a = 2.0, b = 3.0))  # (a = 3.0, b = 2.0)
"""
Base.@nospecializeinfer function gradient(@nospecialize(f), @nospecialize(xs...); backend = :auto)
    return value_and_gradient(f, xs...; backend)[2]
end
