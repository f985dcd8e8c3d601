# Checks, branches and final outputs: the control flow that a step may have.

"""
    check(condition, message)

Assert `condition`, a `Bool` or an array of them. If any is false, the step stores nothing and the
run ends with a [`CheckError`](@ref) that has `message`.

    check(isfinite(loss), "the loss is not finite")
"""
function check(@nospecialize(condition), message::AbstractString)::Nothing
    if !is_tracing()
        all(condition) || throw(CheckError(message, 1))
        return nothing
    end
    trace, flags = current_trace(), node_of(condition)
    flags.type === Bool || throw(HotLoopError("`check` takes Bools, not $(flags.type)."))
    flag = length(flags) == 1 ? flags : node_of(all(traced(flags, flags.dims)))
    for open in Iterators.reverse(trace.conditions)
        flag = IR.when(open, flag, node_of(true))
    end
    any(old -> old.flag === flag, trace.checks) || push!(trace.checks, IR.Check(flag, message))
    return nothing
end

"""
    when(f, flag, otherwise)

`flag ? f() : otherwise`, where `flag` may be traced. The two sides must have the same structure,
types and sizes. Work that only `f` needs is skipped on steps where `flag` is false.

    target = when(() -> polyak(target, critic, 0.005f0), iseven(count), target)
"""
when(@nospecialize(f), flag::Bool, @nospecialize(otherwise)) = flag ? f() : otherwise

function when(@nospecialize(f), flag::TracedNumber{Bool}, @nospecialize(otherwise))
    require_single(flag)
    conditions = current_trace().conditions
    push!(conditions, flag.node)
    taken = try
        f()
    finally
        pop!(conditions)
    end
    return map_paths("the result of `when`", Any[otherwise, taken]) do path, no, yes
        yes === no && return no
        foreach(require_single, Any[no, yes])
        node = node_of(no)
        return traced(
            IR.when(flag.node, matching_node(path, yes, node.type, shape(no)), node),
            shape(no),
        )
    end
end

"The node of `value`, which must have the given type and size."
function matching_node(path::String, @nospecialize(value), type::DataType, dims::Shape)::Node
    node = node_of(value)
    node.type === type && shape(value) == dims && return node
    hint = node.type === Float64 && type === Float32 ?
        " A literal such as 0.1 is a Float64: write 0.1f0." :
        ""
    message = "$path should be $type of size $(Tuple(dims)), but it is $(node.type) of size " *
        "$(size(value)).$hint"
    throw(HotLoopError(message))
end

struct LastStep
    value::Any
end

"""
    last_step(outputs)

Mark outputs of a loop's step as wanted from the last step of a run only. Work that only they need
is skipped on the other steps.

    step(state, x, _) = state .+ x, last_step(sum(state))
"""
last_step(@nospecialize(outputs)) = is_tracing() ? map_tree(LastStep, outputs) : outputs
