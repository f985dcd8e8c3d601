# List scheduling: a simulation of when each part of a step would run, given the lanes that some or
# all are on. It counts the cost of signals and of moving arrays between cores.

# These lie between what cores on one die and on two take.
"Estimated nanoseconds for one core to see that another is done."
const SIGNAL_COST = 300.0

"Estimated nanoseconds to fetch an array from another core. The rest of a long one streams."
fetch_cost(bytes::Int)::Float64 = 120 + 0.04bytes + 0.06min(bytes, 32_768)

"Another part, by its index, and the nanoseconds that it costs to be on another lane than it."
struct Link
    part::Int
    cost::Float64
end

"A part that could be run next on a lane: when its inputs are there, and what fetching them costs."
struct Option
    part::Int
    lane::Int
    at::Float64
    fetch::Float64
    urgency::Float64
end

"""
The most ready parts that are compared for the next place. The rest wait in a heap, most urgent
first: comparing them all each time would be quadratic in the width of the graph.
"""
const MOST_CANDIDATES = 128

"The dependence graph of parts, by index, with scratch arrays: a search simulates it many times."
struct Timeline
    costs::Vector{Float64}
    inputs::Vector{Vector{Link}}
    carried::Vector{Vector{Link}}
    followers::Vector{Vector{Int}}
    "The critical path from each part's start to the step's end."
    urgency::Vector{Float64}
    lane::Vector{Int}
    start::Vector{Float64}
    finish::Vector{Float64}
    free_at::Vector{Float64}
    waiting::Vector{Int}
    options::Vector{Option}
    backlog::Heap
end

function Timeline(parts::Vector{Part}, lanes::Int)
    index, n = Dict{Part, Int}(part => i for (i, part) in enumerate(parts)), length(parts)
    function links(inputs::Dict{Part, Int})::Vector{Link}
        found = Link[Link(index[part], fetch_cost(bytes)) for (part, bytes) in inputs]
        return sort!(found; by = link -> link.part)
    end
    inputs = Vector{Link}[links(part.inputs) for part in parts]
    costs = Float64[part.cost for part in parts]
    followers, urgency = Vector{Int}[Int[] for _ in parts], copy(costs)
    for i in n:-1:1, link in inputs[i]
        push!(followers[link.part], i)
        urgency[link.part] = max(urgency[link.part], costs[link.part] + urgency[i])
    end
    carried = Vector{Link}[links(inputs) for inputs in carried_inputs(parts)]
    scratch = (zeros(Int, n), zeros(n), zeros(n), zeros(lanes), zeros(Int, n), Option[], Heap())
    return Timeline(costs, inputs, carried, followers, urgency, scratch...)
end

"Add the options of running the ready part `i` on its `chosen` lane, or on each if that is 0."
@inline function offer!(t::Timeline, i::Int, chosen::Vector{Int}, urgency::Float64)::Nothing
    @inbounds for lane in (chosen[i] == 0 ? (1:length(t.free_at)) : (chosen[i]:chosen[i]))
        at, fetch = 0.0, 0.0
        for link in t.inputs[i]
            foreign = t.lane[link.part] != lane
            at = later(at, t.finish[link.part] + foreign * SIGNAL_COST)
            fetch += foreign * link.cost
        end
        for link in t.carried[i]
            chosen[link.part] in (0, lane) || (fetch += link.cost)
        end
        push!(t.options, Option(i, lane, at, fetch, urgency - (chosen[i] == 0) * 4fetch))
    end
    return nothing
end

"Offer a part whose inputs are all scheduled, if there is room. Returns the number of candidates."
@inline function make_ready!(t::Timeline, i::Int, chosen, urgency, candidates::Int)::Int
    if candidates < MOST_CANDIDATES && isempty(t.backlog)
        offer!(t, i, chosen, urgency[i])
        return candidates + 1
    end
    heap_push!(t.backlog, -urgency[i], i)
    return candidates
end

# `max` would spend time on NaN.
@inline later(a::Float64, b::Float64)::Float64 = ifelse(a > b, a, b)

"""
Give each part a time, and a lane unless one is `chosen` for it. Next is always the option with the
most `urgency`, less the time at which it could start (Sih and Lee 1993).

Returns the step's length, plus a share of all that is fetched: traffic that fits into a gap still
makes a schedule sensitive to errors in the estimates.
"""
function simulate!(t::Timeline, chosen::Vector{Int}, urgency::Vector{Float64})::Float64
    (; options, free_at, waiting) = t
    fill!(free_at, 0)
    candidates, fetched = 0, 0.0
    for i in eachindex(waiting)
        waiting[i] = length(t.inputs[i])
        waiting[i] == 0 && (candidates = make_ready!(t, i, chosen, urgency, candidates))
    end
    @inbounds while !isempty(options)
        best, choice = -Inf, 0
        for (r, option) in enumerate(options)
            # Idle time is lost for good, so it counts for more than a late start.
            free = free_at[option.lane]
            score = option.urgency - free - 5later(0.0, option.at - free)
            score > best && ((best, choice) = (score, r))
        end
        (; part, lane, at, fetch) = options[choice]
        options[choice] = options[end]
        pop!(options)
        chosen[part] == 0 && filter!(option -> option.part != part, options)
        t.lane[part], t.start[part] = lane, later(at, free_at[lane])
        t.finish[part] = free_at[lane] = t.start[part] + fetch + t.costs[part]
        fetched += fetch
        candidates -= 1
        for next in t.followers[part]
            waiting[next] -= 1
            waiting[next] == 0 && (candidates = make_ready!(t, next, chosen, urgency, candidates))
        end
        if candidates < MOST_CANDIDATES && !isempty(t.backlog)
            next = heap_pop!(t.backlog)
            offer!(t, next, chosen, urgency[next])
            candidates += 1
        end
    end
    return maximum(free_at) + 0.25fetched
end
