# A loop whose body is traced once, however often it runs. Julia's own `for` is unrolled by tracing.

"Slice `i` of an array along its last axis."
last_slice(x::AbstractArray, i::Int) = x[ntuple(Returns(:), ndims(x) - 1)..., i]

"""
    counted_loop(f, count, state, sequences = ()) -> (state, outputs)

Repeat `f(state, slices) -> (state, output)` `count` times. `slices` has one slice of each array of
`sequences`, whose last axes have length `count`. The outputs are stacked along a new last axis.
Each of these is an array, a number or a tree of them, and the state keeps its types and sizes. The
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
    map_paths("sequences", Any[sequences]) do path, x
        x isa AbstractArray && ndims(x) > 0 && size(x)[end] == count && return nothing
        throw(HotLoopError("$path must be an array whose last axis has length $count."))
    end
    is_tracing() && return record_loop(f, count, state, sequences)
    outputs = Any[]
    for i in 1:count
        state, output = f(state, map_tree(x -> last_slice(x, i), sequences))
        push!(outputs, output)
    end
    stacked(slices...) = is_static(slices[1]) ? slices[1] : stack(collect(slices))
    return state, map_tree(stacked, outputs...)
end

"`tree`, with each array or number replaced by the next of `nodes`, of size `dims(leaf)`."
function with_leaves!(nodes::Vector{Node}, @nospecialize(dims), @nospecialize(tree))
    return map_tree(leaf -> is_static(leaf) ? leaf : traced(popfirst!(nodes), dims(leaf)), tree)
end

function leaf_nodes(@nospecialize(tree))::Vector{Node}
    foreach(require_single, leaves(tree))
    return Node[node_of(leaf) for leaf in leaves(tree) if !is_static(leaf)]
end

function record_loop(@nospecialize(f), count::Int, @nospecialize(state), @nospecialize(sequences))
    checks, outputs = current_trace().checks, Ref{Any}()
    earlier, inside = length(checks), IR.Check[]
    matrices = Node[IR.reshape_to(x, [length(x) ÷ count, count]) for x in leaf_nodes(sequences)]
    final, stacked = IR.counted_loop(count, leaf_nodes(state), matrices) do carried, columns
        before = with_leaves!(copy(carried), shape, state)
        slices = with_leaves!(copy(columns), x -> shape(x)[1:(end - 1)], sequences)
        after, outputs[] = within(() -> f(before, slices), :loop)
        next = Node[]
        map_paths("the loop's state", Any[before, after]) do path, old, new
            if is_static(old)
                return isequal(old, new) || throw(HotLoopError("$path is $old, and can't change."))
            end
            require_single(new)
            node = matching_node("The new value of $path", new, old.node.type, shape(old))
            return push!(next, node)
        end
        # A check in the body must hold in every iteration, so its flag becomes an output.
        append!(inside, splice!(checks, (earlier + 1):length(checks)))
        return next, Node[leaf_nodes(outputs[]); Node[check.flag for check in inside]]
    end
    results = with_leaves!(stacked, y -> Int[shape(y); count], outputs[])
    for (old, flags) in zip(inside, stacked)
        push!(checks, IR.Check(node_of(all(traced(flags, [count]))), old.message))
    end
    return with_leaves!(final, shape, state), results
end
