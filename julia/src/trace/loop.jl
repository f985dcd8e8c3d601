# A loop whose body is traced once, however often it runs. Each pass of Julia's own `for` is traced.

"Slice `i` of an array along its last axis."
last_slice(x::AbstractArray, i::Int) = x[ntuple(Returns(:), ndims(x) - 1)..., i]

"""
    counted_loop(f, count, state, sequences = ()) -> (state, outputs)

Repeat `f(state, slices) -> (state, output)` `count` times. `slices` has one slice of each array of
`sequences`, whose last axes have length `count`. The outputs are stacked along a new last axis.
Each of these is an array, a number or a tree of them, and the state keeps its sizes. The
output may be `nothing`. Gradients pass through the loop, and a `check` in it must always hold.

    total, sums = counted_loop(3, 0.0, [1.0, 2.0, 3.0]) do sum, x
        return sum + x, sum + x
    end  # 6.0, [1.0, 3.0, 6.0]
"""
function counted_loop(
    @nospecialize(f),
    count::Int,
    @nospecialize(state),
    @nospecialize(sequences = ()),
)
    count >= 1 || throw(HotLoopError("count is $count, but a loop must run at least once."))
    map_paths("sequences", Any[sequences], :none) do path, x
        x isa AbstractArray && ndims(x) > 0 && size(x)[end] == count && return nothing
        throw(HotLoopError("$path must be an array whose last axis has length $count."))
    end
    is_tracing() && return record_loop(f, count, state, sequences)
    outputs = Any[]
    for i in 1:count
        state, output = f(state, map_leaves(x -> last_slice(x, i), sequences))
        push!(outputs, output)
    end
    stacked(slices...) = is_static(slices[1]) ? slices[1] : stack(collect(slices))
    return state, map_leaves(stacked, outputs...)
end

"""
    scan(f, state, xs) -> (state, outputs)

Repeat `f(state, x) -> (state, output)` for each slice `x` along the last axis of `xs`, which is an
array, a range or a tree of them. The outputs are stacked along a new last axis, or are `nothing`.

`f` is traced once, so the time to compile doesn't grow with the steps, and gradients pass through.
The state keeps its structure and sizes. Its types widen to those that `f` gives, so a total may
start at `0`.

    total, sums = scan(0, [1.0, 2.0, 3.0]) do sum, x
        return sum + x, sum + x
    end  # 6.0, [1.0, 3.0, 6.0]
"""
function scan(@nospecialize(f), @nospecialize(state), @nospecialize(xs))
    arrays = all_leaves(xs)
    if isempty(arrays) || !(arrays[1] isa AbstractArray && ndims(arrays[1]) > 0)
        throw(HotLoopError(
            "`scan` goes along arrays, not $(summary(xs)). For `n` steps, pass `1:n`.",
        ))
    end
    return counted_loop(Call(scan_step, Any[f]), size(arrays[1])[end], state, xs)
end

function scan_step(@nospecialize(f), @nospecialize(state), @nospecialize(x))
    result = f(state, x)
    result isa Tuple && length(result) == 2 && return result
    throw(HotLoopError("`scan`'s function must return `(state, output)`, not $(summary(result))."))
end

"`tree`, with each array or number replaced by the next of `nodes`, of size `dims(leaf)`."
function with_leaves!(nodes::Vector{Node}, @nospecialize(dims), @nospecialize(tree), path::String)
    return map_paths(path, Any[tree], :exact) do _, leaf
        return is_static(leaf) ? leaf : traced(popfirst!(nodes), dims(leaf))
    end
end

function leaf_ids(t::Trace, @nospecialize(tree))::Vector{Id}
    return Id[whole_id(t, leaf) for leaf in all_leaves(tree) if !is_static(leaf)]
end

"Thrown when a loop's body widens the types of its state, so that it is traced again with `types`."
struct WiderState <: Exception
    types::Vector{DataType}
end

"The entries of a loop's state `after` an iteration, checked against those `before` it."
function next_state(t::Trace, @nospecialize(before), @nospecialize(after))::Vector{Id}
    ids, types = Id[], DataType[]
    map_paths("the loop's state", Any[before, after], :none) do path, old, new
        if is_static(old)
            return isequal(old, new) || throw(HotLoopError("$path is $old, and can't change."))
        end
        id = whole_id(t, new)
        push!(types, promote_type(type_of(t, old.id), type_of(t, id)))
        widened = value_at(t, converted!(t, id, types[end]), ndims(new))
        return push!(ids, matching_id(t, "The new value of $path", widened, types[end], shape(old)))
    end
    require_settings(settings_of("the loop's state", before), "the loop's state", after)
    types == DataType[type_of(t, id) for id in leaf_ids(t, before)] || throw(WiderState(types))
    return ids
end

function record_loop(@nospecialize(f), count::Int, @nospecialize(state), @nospecialize(sequences))
    t = current_trace()
    initial, earlier = nodes_at(t, leaf_ids(t, state)), length(t.checks)
    columns(x::Node)::Node = IR.reshape_to(x, [length(x) ÷ count, count])
    matrices = map(columns, nodes_at(t, leaf_ids(t, sequences)))
    while true
        push!(t.bodies, length(t.entries) + 1)
        try
            return record_body(t, f, count, state, initial, sequences, matrices)
        catch error
            error isa WiderState || rethrow()
            initial = Node[IR.convert_to(x, type) for (x, type) in zip(initial, error.types)]
            resize!(t.checks, earlier)
        finally
            pop!(t.bodies)
        end
    end
end

function record_body(
    t::Trace,
    @nospecialize(f),
    count::Int,
    @nospecialize(state),
    initial::Vector{Node},
    @nospecialize(sequences),
    matrices::Vector{Node},
)
    earlier, outputs, messages = length(t.checks), Ref{Any}(), String[]
    final, stacked = IR.counted_loop(count, initial, matrices) do carried, columns
        before = with_leaves!(copy(carried), shape, state, "the loop's state")
        slices = with_leaves!(copy(columns), x -> shape(x)[1:(end - 1)], sequences, "sequences")
        after, outputs[] = within(Call(f, Any[before, slices]), :loop)
        next = next_state(t, before, after)
        # A check in the body must hold in every iteration, so its flag becomes an output.
        inside = merged_checks!(t, splice!(t.checks, (earlier + 1):length(t.checks)))
        append!(messages, map(last, inside))
        nodes = nodes_at(t, Id[next; leaf_ids(t, outputs[]); Id[flag for (flag, _) in inside]])
        return nodes[1:length(next)], nodes[(length(next) + 1):end]
    end
    results = with_leaves!(stacked, y -> Int[shape(y); count], outputs[], "the loop's output")
    for (message, flags) in zip(messages, stacked)
        push!(t.checks, push_node!(t, all_of(flags)) => message)
    end
    return with_leaves!(final, shape, state, "the loop's state"), results
end
