# Finding a loop whose passes feed each other, and making it a counted loop. Among the entries that
# could not be batched, it is a stretch that repeats itself with some period.

"The fewest passes, and the fewest entries in all, that are worth a loop."
const FEWEST_PASSES, FEWEST_ROLLED = 8, 256

"How many passes back a pass may read."
const LONGEST_LAG = 3

"A loop on the tape."
struct Recurrence
    "Its entries, with a column for each pass."
    passes::Matrix{Id}
    """
    For each operand of each row: how many entries earlier it was computed, counting down the
    columns. It is 0 for one from outside the loop.
    """
    distances::Vector{Vector{Int}}
    "The entries that come before the first pass, the latest last."
    before::Vector{Id}
    "The entries that something after the loop reads."
    wanted::Set{Id}
end

"How far before `singles[i]` its operand `x` is, or 0 if that is too far for `period`."
function distance_back(t::Trace, i::Int, x::Id, period::Int)::Int
    place = is_pending(t, x) ? Int(t.scratch[x]) : 0
    return place > 0 && i - place <= LONGEST_LAG * period ? i - place : 0
end

"Whether the entry `period` after `singles[i]` does the same, one pass later."
function repeats(t::Trace, singles::Vector{Id}, i::Int, period::Int)::Bool
    1 <= i <= length(singles) - period || return false
    a, b = singles[i], singles[i + period]
    t.entries[a].recipe == t.entries[b].recipe && body_of(t, a) == body_of(t, b) || return false
    return all(zip(operands_of(t, a), operands_of(t, b))) do (x, y)
        distance_back(t, i, x, period) == distance_back(t, i + period, y, period)
    end
end

"The start, period and passes of the longest repeating stretch that holds `singles[anchor]`."
function longest_stretch(t::Trace, singles::Vector{Id}, anchor::Int)::NTuple{3, Int}
    best = (anchor, 1, 0)
    for period in 1:(length(singles) ÷ FEWEST_PASSES)
        covered = best[2] * best[3]
        2covered > length(singles) && break
        period < covered && period % best[2] == 0 && continue
        start = stop = anchor
        while repeats(t, singles, stop, period)
            stop += 1
        end
        while stop > anchor && repeats(t, singles, start - 1, period)
            start -= 1
        end
        count = (stop - start) ÷ period + 1
        count >= FEWEST_PASSES && count * period > covered && (best = (start, period, count))
    end
    return best
end

"Whether a loop may read `ids`, one on each pass. Stacking separate weights would copy them all."
function can_stack(t::Trace, ids::Vector{Id})::Bool
    is_apart(id::Id)::Bool = !is_constant(t, id) && t.column[id] == 0
    return prod(dims_of(t, ids[1])) <= 64 || !any(is_apart, ids) || is_shared(t, ids)
end

"A repeating stretch as a loop, or `nothing` if its passes share no value or it can't stand alone."
function as_recurrence(t::Trace, pending::Vector{Id}, singles::Vector{Id}, (start, period, count))
    passes = reshape(singles[start:(start + period * count - 1)], period, count)
    distances = Vector{Int}[
        Int[distance_back(t, start + row - 1, x, period) for x in operands_of(t, passes[row])]
        for row in 1:period
    ]
    any(row -> any(>=(row), distances[row]), 1:period) || return nothing
    inside, uses = BitSet(passes), Dict{Id, Int}()
    after = copy(inside)
    for id in pending
        any(in(after), operands_of(t, id)) && push!(after, id)
    end
    for row in 1:period, (place, distance) in enumerate(distances[row])
        ids = operands_at(t, passes[row, :], place:place)
        distance == 0 && (any(in(after), ids) || !can_stack(t, ids)) && return nothing
        distance == 0 || foreach(id -> uses[id] = get(uses, id, 0) + 1, ids)
    end
    wanted = Set{Id}(id for id in passes if t.uses[id] > get(uses, id, 0))
    before = singles[max(1, start - LONGEST_LAG * period):(start - 1)]
    return Recurrence(passes, distances, before, wanted)
end

function find_recurrence(t::Trace, pending::Vector{Id}, groups::Vector{Vector{Id}})
    length(groups) >= FEWEST_ROLLED || return nothing
    singles = sort!(Id[members[1] for members in groups if length(members) == 1])
    t.scratch[pending] .= 0
    t.scratch[singles] .= eachindex(singles)
    for eighths in (4, 2, 6, 1, 7)
        stretch = longest_stretch(t, singles, max(1, length(singles) * eighths ÷ 8))
        stretch[2] * stretch[3] >= FEWEST_ROLLED || continue
        found = as_recurrence(t, pending, singles, stretch)
        found === nothing || return found
    end
    return nothing
end

"The row that computes an operand of `row`, and how many passes earlier."
function row_and_lag(loop::Recurrence, row::Int, distance::Int)::Tuple{Int, Int}
    period = size(loop.passes, 1)
    return mod1(row - distance, period), cld(distance - row + 1, period)
end

first_value(loop::Recurrence, row::Int, lag::Int)::Id = loop.before[
    end + row - lag * size(loop.passes, 1),
]

"Lower what a loop reads, and return how many passes back each of its rows is read."
function lower_inputs!(t::Trace, loop::Recurrence)::Vector{Int}
    inputs, lags = Id[], zeros(Int, size(loop.passes, 1))
    for (row, distances) in enumerate(loop.distances), (place, distance) in enumerate(distances)
        if distance == 0
            append!(inputs, operands_at(t, loop.passes[row, :], place:place))
        else
            source, lag = row_and_lag(loop, row, distance)
            lags[source] = max(lags[source], lag)
        end
    end
    for row in eachindex(lags), lag in 1:lags[row]
        push!(inputs, first_value(loop, row, lag))
    end
    lower!(t, inputs)
    return lags
end

"""
The nodes of one pass. `history[row]` holds the placeholders for a row's values in earlier passes,
the latest first. Values from outside that differ between passes are added to `sequences`.
"""
function lower_pass!(
    t::Trace,
    loop::Recurrence,
    history::Vector{Vector{Node}},
    sequences::Vector{Pair{Node, Node}},
)::Vector{Node}
    values, columns = Node[], Dict{Node, Node}()
    function operand(row::Int, place::Int, distance::Int)::Node
        if distance != 0
            source, lag = row_and_lag(loop, row, distance)
            return lag == 0 ? values[source] : history[source][lag]
        end
        ids = operands_at(t, loop.passes[row, :], place:place)
        is_shared(t, ids) && return node_at(t, ids[1])
        batch = batch_of(t, ids)
        column = get!(columns, batch) do
            return last(push!(
                sequences,
                IR.input(t.graph, batch.type, [size(batch, 1)]) => batch,
            ))[1]
        end
        return IR.reshape_to(column, dims_of(t, ids[1]))
    end
    for (row, distances) in enumerate(loop.distances)
        (; build, runs) = recipe_of(t, loop.passes[row])
        nodes = Node[operand(row, place, distance) for (place, distance) in enumerate(distances)]
        if !isempty(runs)
            flat = Node[IR.repeated_columns(x, 1) for x in nodes]
            nodes = Node[IR.concatenate(flat[run], 2) for run in run_ranges(runs, length(flat))]
        end
        push!(values, built(build, nodes, 1))
    end
    return values
end

function lower_recurrence!(t::Trace, loop::Recurrence)::Nothing
    (; passes, wanted), lags = loop, lower_inputs!(t, loop)
    count_operations!(t, size(passes, 1), passes[1])
    history = Vector{Node}[
        Node[IR.input(t.graph, kind_of(t, passes[row])...) for _ in 1:lags[row]]
        for row in eachindex(lags)
    ]
    sequences, carried, last_values = Pair{Node, Node}[], IR.Carried[], Id[]
    values = lower_pass!(t, loop, history, sequences)
    for row in eachindex(lags), lag in 1:lags[row]
        next = lag == 1 ? values[row] : history[row][lag - 1]
        push!(carried, IR.Carried(history[row][lag], node_at(t, first_value(loop, row, lag)), next))
        push!(last_values, passes[row, end + 1 - lag])
    end
    needs_stacking(id::Id)::Bool = id in wanted && !(id in last_values)
    stacked = filter(row -> any(needs_stacking, passes[row, :]), eachindex(lags))
    results = IR.close_loop(size(passes, 2), carried, sequences, values[stacked])
    for (id, node) in zip(last_values, results)
        t.source[id] = length(push!(t.sources, node))
    end
    for (row, node) in zip(stacked, results[(length(carried) + 1):end])
        t.source[passes[row, :]] .= length(push!(t.sources, node))
        t.column[passes[row, :]] .= axes(passes, 2)
    end
    return nothing
end
