# From the tape to the graph. This is re-rolling: what a loop unrolled becomes one batched operation
# where the passes are independent (`groups.jl`), a sum where they add to a total (`chains.jl`), and
# a counted loop where each feeds the next (`recurrences.jl`).

"Whether the lowering under way has reached an entry, and is still to make its node."
is_pending(t::Trace, id::Id)::Bool = t.entries[id].recipe > 0 && t.visit[id] == t.visits

"The entries that `roots` need and that have no nodes yet, in order. It counts their `uses`."
function pending_entries!(t::Trace, roots::Vector{Id})::Vector{Id}
    known, count = length(t.source), length(t.entries)
    for list in (t.source, t.column, t.visit, t.uses, t.scratch)
        fill!(view(resize!(list, count), (known + 1):count), 0)
    end
    for id in (known + 1):count
        t.entries[id].recipe == NODE && (t.source[id] = t.entries[id].data)
    end
    t.visits += 1
    pending, stack = Id[], copy(roots)
    while !isempty(stack)
        id = pop!(stack)
        t.source[id] == 0 || continue
        if t.visit[id] != t.visits
            t.visit[id], t.uses[id] = t.visits, 0
            is_constant(t, id) || push!(pending, id)
            foreach(x -> push!(stack, x), operands_of(t, id))
        end
        t.uses[id] += 1
    end
    return sort!(pending)
end

"The node of an entry that is a constant, or has been lowered."
function node_at(t::Trace, id::Id)::Node
    entry, (type, dims) = t.entries[id], kind_of(t, id)
    entry.recipe == NUMBER && return IR.constant(t.graph, type, from_bits(type, entry.data))
    if entry.recipe == ARRAY
        return get!(() -> IR.constant(t.graph, t.arrays[entry.data]), t.array_nodes, id)
    end
    source, column = t.sources[t.source[id]], Int(t.column[id])
    return column == 0 ? source : IR.reshape_to(IR.slice(source, 2, column - 1, 1), dims)
end

function constant_batch(t::Trace, ids::Vector{Id}, ::Type{T})::Node where {T}
    values = Matrix{T}(undef, prod(dims_of(t, ids[1])), length(ids))
    for (column, id) in enumerate(ids)
        entry = t.entries[id]
        if entry.recipe == NUMBER
            values[column] = from_bits(T, entry.data)
        else
            copyto!(values, (column - 1) * size(values, 1) + 1, t.arrays[entry.data])
        end
    end
    return IR.constant(t.graph, values)
end

"`ids` cut into stretches that are constants, one value repeated, or evenly spaced in one batch."
function stretches(t::Trace, ids::Vector{Id})::Vector{UnitRange{Int}}
    found, start = UnitRange{Int}[], 1
    gap(i::Int)::Int = t.column[ids[i]] - t.column[ids[i - 1]]
    for i in 2:length(ids)
        t.source[ids[i]] == t.source[ids[start]] && gap(i) == gap(start + 1) && continue
        push!(found, start:(i - 1))
        start = i
    end
    return push!(found, start:length(ids))
end

"The batch of one of the `stretches`."
function stretch_batch(t::Trace, ids::Vector{Id})::Node
    first, count = ids[1], length(ids)
    is_constant(t, first) && return constant_batch(t, ids, type_of(t, first))
    step = count == 1 ? 0 : Int(t.column[ids[2]] - t.column[first])
    step == 0 && return IR.repeated_columns(node_at(t, first), count)
    return IR.slice(t.sources[t.source[first]], 2, t.column[first] - 1, count, step)
end

"The batch of `ids`, however they lie in their sources, by gathering from all of those."
function gathered_batch(t::Trace, ids::Vector{Id})::Node
    constants = filter(id -> is_constant(t, id), ids)
    parts = isempty(constants) ? Node[] : Node[stretch_batch(t, constants)]
    starts, total, taken = Dict{Int32, Int}(), length(constants), 0
    columns = zeros(Int, length(ids))
    for (i, id) in enumerate(ids)
        source = t.source[id]
        if source != 0 && !haskey(starts, source)
            push!(parts, t.column[id] == 0 ? stretch_batch(t, Id[id]) : t.sources[source])
            starts[source], total = total, total + size(parts[end], 2)
        end
        columns[i] = source == 0 ? (taken += 1) - 1 : starts[source] + max(t.column[id] - 1, 0)
    end
    return IR.gather(IR.concatenate(parts, 2), IR.constant(t.graph, columns))
end

"Batches that, side by side, hold the values of `ids`."
function batch_pieces(t::Trace, ids::Vector{Id})::Vector{Node}
    ranges = stretches(t, ids)
    sources = length(Set{Int32}(t.source[ids[range[1]]] for range in ranges))
    length(ranges) > sources + SMALLEST_BATCH && return Node[gathered_batch(t, ids)]
    return Node[stretch_batch(t, ids[range]) for range in ranges]
end

batch_of(t::Trace, ids::Vector{Id})::Node = IR.concatenate(batch_pieces(t, ids), 2)

is_shared(t::Trace, ids::Vector{Id})::Bool = all(id -> are_same(t, ids[1], id), ids)

"The operands at `places` of each of `members` in turn."
function operands_at(t::Trace, members::Vector{Id}, places::UnitRange{Int})::Vector{Id}
    found = sizehint!(Id[], length(members) * length(places))
    for id in members, place in places
        push!(found, operands_of(t, id)[place])
    end
    return found
end

"For a sum, whose terms may come in any order: a batch of partial sums, with nothing copied."
function partial_sum(t::Trace, ids::Vector{Id})::Node
    places = sort!(Int[(Int(t.source[id]) << 32) + i for (i, id) in enumerate(ids)])
    sums = Node[IR.reduce_along(:sum, x, [2]) for x in batch_pieces(t, ids[places .& (2^32 - 1)])]
    return foldl((a, b) -> IR.apply(:add, a, b), sums)
end

"The node of one entry, or the batch of several."
function lower_group(t::Trace, members::Vector{Id})::Node
    (; name, build, runs), count = recipe_of(t, members[1]), length(members)
    nodes, batches = Node[], Pair{Node, Node}[]
    for run in run_ranges(runs, Int(t.entries[members[1]].count))
        ids = operands_at(t, members, run)
        if isempty(runs) && is_shared(t, ids)
            push!(nodes, node_at(t, ids[1]))
        elseif count == 1
            push!(nodes, name === :total ? partial_sum(t, ids) : batch_of(t, ids))
        else
            one = IR.input(t.graph, type_of(t, ids[1]), parameter_dims(t, ids[1], runs, run))
            push!(nodes, one)
            push!(batches, one => IR.reshape_to(batch_of(t, ids), [length(one), count]))
        end
    end
    node = built(build, nodes, count)
    return count == 1 ? node : IR.batched(node, batches, count)
end

"Count `count` more operations, and refuse too many. `id` is an entry from the midst of them."
function count_operations!(t::Trace, count::Int, id::Id)::Nothing
    (t.lowered += count) <= t.limit && return nothing
    limit = t.limit == MAX_OPERATIONS ?
        "$MAX_OPERATIONS operations" :
        "$MAX_DIFFERENTIATED operations in one gradient"
    distance(sample::Pair{Id, Any})::Int = abs(sample.first - id)
    place = isempty(t.samples) ? "" : places_in(argmin(distance, t.samples).second)
    problem = "The function unrolls to over $limit, which would take minutes to compile."
    throw(HotLoopError("$problem $LOOP_ADVICE$place"))
end

"Give `roots` their sources."
function lower!(t::Trace, roots::Vector{Id})::Nothing
    pending = pending_entries!(t, roots)
    isempty(pending) && return nothing
    collapse_chains!(t, pending) && (pending = pending_entries!(t, roots))
    groups = grouped!(t, pending, roots)
    recurrence = find_recurrence(t, pending, groups)
    if recurrence !== nothing
        t.source[pending] .= 0
        t.column[pending] .= 0
        lower_recurrence!(t, recurrence)
        return lower!(t, roots)
    end
    count_operations!(t, length(groups), groups[(end + 1) ÷ 2][1])
    foreach(members -> push!(t.sources, lower_group(t, members)), groups)
    return nothing
end

"The nodes of entries. Ask for all that are needed at once, so that like ones can be batched."
function nodes_at(t::Trace, ids::Vector{Id})::Vector{Node}
    lower!(t, ids)
    return Node[node_at(t, id) for id in ids]
end
