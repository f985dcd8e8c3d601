# Sums and joins of many values. A loop that adds to a total makes a chain in which each addition
# waits for the last. As one entry with all the terms, it can instead sum a batch.

"The fewest terms that make a chain one sum. A shorter formula keeps the order it was written in."
const FEWEST_TERMS = 16

"A run of `parts`, given as a batch, as one array with the parts end to end along `axis`."
function joined_batch(batch::Node, part::Shape, axis::Int)::Node
    rank, count = max(axis, length(part)), size(batch, 2)
    dims = IR.at_rank(part, rank)
    apart = IR.reshape_to(batch, Int[dims; count])
    dims[axis] *= count
    return IR.reshape_to(IR.permute(apart, Int[1:axis; rank + 1; (axis + 1):rank]), dims)
end

"The entry that joins `parts`, of one element type, along `axis`."
function join_entry!(t::Trace, axis::Int, parts::Vector{Id})::Entry
    if length(parts) < SMALLEST_BATCH
        return new_entry!(nodes -> IR.concatenate(nodes, axis), t, :join, [axis], parts, NONE)
    end
    runs, shapes = Int[], Shape[]
    for (i, id) in enumerate(parts)
        if i > 1 && t.entries[id].kind == t.entries[parts[i - 1]].kind
            runs[end] += 1
        else
            push!(runs, 1)
            push!(shapes, dims_of(t, id))
        end
    end
    return new_entry!(t, :join, [axis], parts, runs) do batches
        pieces = Node[joined_batch(x, part, axis) for (x, part) in zip(batches, shapes)]
        return IR.concatenate(pieces, axis)
    end
end

"The entry for the sum of `added`, less the sum of `taken`."
function total_entry!(t::Trace, added::Vector{Id}, taken::Vector{Id})::Entry
    dims, runs = dims_of(t, added[1]), filter!(>(0), [length(added), length(taken)])
    return new_entry!(t, :total, runs, Id[added; taken], runs) do batches
        sums = Node[IR.reshape_to(IR.reduce_along(:sum, x, [2]), dims) for x in batches]
        return length(sums) == 1 ? sums[1] : IR.apply(:subtract, sums)
    end
end

"Whether an entry adds or subtracts two values of its own shape."
function is_additive(t::Trace, id::Id)::Bool
    entry = t.entries[id]
    entry.count == 2 || return false
    name, (a, b) = t.recipes[entry.recipe].name, operands_of(t, id)
    return (name === :add || name === :subtract) &&
        t.entries[a].kind == t.entries[b].kind == entry.kind
end

"Whether only one entry needs `id`, so that it can become part of that one."
is_link(t::Trace, id::Id)::Bool = is_pending(t, id) && t.uses[id] == 1

"Whether two entries are the same operation on the results of the same operations."
function are_alike(t::Trace, a::Id, b::Id)::Bool
    t.entries[a].recipe == t.entries[b].recipe || return false
    pairs = zip(operands_of(t, a), operands_of(t, b))
    return all(((x, y),) -> t.entries[x].recipe == t.entries[y].recipe, pairs)
end

"""
The terms of the chain that ends at `root`, as those added and those taken away. `terms(id)` counts
those below an entry. A short sum beside the chain stays whole, so that `total += a - b` keeps the
accuracy of each difference.
"""
function chain_terms!(t::Trace, root::Id, terms::F)::NTuple{2, Vector{Id}} where {F}
    added, taken, stack, latest = Id[], Id[], [(root, true)], root
    while !isempty(stack)
        id, adds = pop!(stack)
        t.scratch[id] = 0
        a, b = operands_of(t, id)
        b_adds = adds == (recipe_of(t, id).name === :add)
        sides = terms(a) >= terms(b) ? ((b, b_adds), (a, adds)) : ((a, adds), (b, b_adds))
        for (side, (x, x_adds)) in enumerate(sides)
            # The chain's first term may be a short sum too. It looks like the next term.
            if terms(x) >= FEWEST_TERMS || (side == 2 && terms(x) > 1 && !are_alike(t, x, latest))
                push!(stack, (x, x_adds))
            else
                push!(x_adds ? added : taken, x)
                latest = x
            end
        end
    end
    return sort!(added), sort!(taken)
end

"The parts of the join `root`, with those that are joins along its axis replaced by their own."
function chain_parts!(t::Trace, root::Id)::Vector{Id}
    parts, stack, settings = Id[], Id[root], recipe_of(t, root).settings
    while !isempty(stack)
        id = pop!(stack)
        opens = is_link(t, id) && is_named(t, id, :join) && recipe_of(t, id).settings == settings
        if id == root || opens
            t.scratch[id] = 0
            append!(stack, Iterators.reverse(operands_of(t, id)))
        else
            push!(parts, id)
        end
    end
    return parts
end

"Make each long chain among the `pending` entries one entry. Returns whether there was any."
function collapse_chains!(t::Trace, pending::Vector{Id})::Bool
    # `scratch` counts the terms of each sum, and is 0 for an entry that a chain has taken in.
    terms(id::Id)::Int = is_link(t, id) ? max(1, t.scratch[id]) : 1
    for id in pending
        t.scratch[id] = is_additive(t, id) ? sum(terms, operands_of(t, id)) : 1
    end
    changed = false
    for id in Iterators.reverse(pending)
        if t.scratch[id] >= FEWEST_TERMS
            t.entries[id], changed = total_entry!(t, chain_terms!(t, id, terms)...), true
        elseif t.scratch[id] == 1 && is_named(t, id, :join)
            any(x -> is_named(t, x, :join), operands_of(t, id)) || continue
            parts = chain_parts!(t, id)
            length(parts) >= max(FEWEST_TERMS, t.entries[id].count + 1) || continue
            t.entries[id], changed = join_entry!(t, recipe_of(t, id).settings[1], parts), true
        end
    end
    return changed
end
