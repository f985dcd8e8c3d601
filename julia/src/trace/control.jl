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
    t = current_trace()
    flags = id_of(t, condition)
    type = type_of(t, flags)
    type === Bool || throw(HotLoopError("`check` takes Bools, not $type."))
    return check!(t, all_of!(t, flags), String(message))
end

function all_of!(t::Trace, flags::Id)::Id
    return isempty(dims_of(t, flags)) ? flags : record!(x -> all_of(x[1]), t, :all, NONE, (flags,))
end

function when!(t::Trace, flag::Id, yes::Id, no::Id)::Id
    return record!(nodes -> IR.when(nodes[1], nodes[2], nodes[3]), t, :when, NONE, (flag, yes, no))
end

function check!(t::Trace, flag::Id, message::String)::Nothing
    for open in Iterators.reverse(t.conditions)
        flag = when!(t, open, flag, push_number!(t, true))
    end
    push!(t.checks, flag => message)
    return nothing
end

"`checks`, with the many that a loop made with one message as one check."
function merged_checks!(t::Trace, checks::Vector{Pair{Id, String}})::Vector{Pair{Id, String}}
    flags, merged = Dict{String, Vector{Id}}(), Pair{Id, String}[]
    foreach(((flag, message),) -> push!(get!(Vector{Id}, flags, message), flag), checks)
    for (flag, message) in checks
        alike = flags[message]
        if length(alike) < FEWEST_TERMS
            push!(merged, flag => message)
        elseif flag == alike[1]
            push!(merged, all_of!(t, push_entry!(t, join_entry!(t, 1, alike))) => message)
        end
    end
    return merged
end

"""
    when(f, flag, otherwise)

`flag ? f() : otherwise`, where `flag` may be traced. The two sides must have the same structure,
types and sizes. Work that only `f` needs is skipped on steps where `flag` is false.

    target = when(() -> polyak(target, critic, 0.005f0), iseven(count), target)
"""
when(@nospecialize(f), flag::Bool, @nospecialize(otherwise)) = flag ? f() : otherwise

function when(@nospecialize(f), flag::TracedBool, @nospecialize(otherwise))
    t = current_trace()
    test = last(push!(t.conditions, whole_id(t, flag)))
    taken = try
        f()
    finally
        pop!(t.conditions)
    end
    return map_paths("the result of `when`", Any[otherwise, taken]) do path, no, yes
        yes === no && return no
        id = whole_id(t, no)
        chosen = when!(t, test, matching_id(t, path, yes, type_of(t, id), shape(no)), id)
        return value_at(t, chosen, ndims(no))
    end
end

"The entry of `value`, which must have the given type and size."
function matching_id(t::Trace, path::String, @nospecialize(value), type::DataType, dims::Shape)::Id
    id = whole_id(t, value)
    found = type_of(t, id)
    found === type && shape(value) == dims && return id
    hint = found === Float64 && type === Float32 ?
        " A literal such as 0.1 is a Float64: write 0.1f0." :
        ""
    message = "$path should be $type of size $(Tuple(dims)), but it is $found of size " *
        "$(size(value)).$hint"
    throw(HotLoopError(message))
end

"""
    last_step(outputs)

Mark outputs of a loop's step as wanted from the last step of a run only. Work that only they need
is skipped on the other steps.

    step(state, x, _) = state .+ x, last_step(sum(state))
"""
function last_step(@nospecialize(outputs))
    is_tracing() || return outputs
    return map_leaves(x -> is_static(x) ? x : applied_to(identity, :last_step, NONE, x), outputs)
end
