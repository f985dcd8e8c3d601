# Simulated annealing of a schedule. Greedy list scheduling leaves cores idle and splits chains that
# share data. This seeded search moves connected groups of parts between lanes, and keeps the moves
# that shorten the estimated step.

"How many parts the search may place in all. It bounds planning at about a tenth of a second."
const SEARCH_EFFORT = 1_000_000

mutable struct Search
    const timeline::Timeline
    const neighbours::Vector{Vector{Link}}
    # The running total of the parts' weights, by which they are drawn.
    const weights::Vector{Float64}
    const group::Vector{Int}
    draws::Int
end

"""
Cluster the parts, and return the leader of each one's cluster. Moving even a few bytes between
cores costs more than a small part does, so union-find merges small parts along their costliest
links.
"""
function leaders(t::Timeline)::Vector{Int}
    leader, large = collect(eachindex(t.costs)), sum(t.costs) / 80
    function find(i::Int)::Int
        while leader[i] != i
            leader[i] = leader[leader[i]]
            i = leader[i]
        end
        return i
    end
    # A result that many parts read would cross over for some of them anyway.
    edges = Tuple{Float64, Int, Int}[
        (link.cost / max(1, length(t.followers[link.part])), i, link.part)
        for i in eachindex(t.costs)
        for link in Link[t.inputs[i]; t.carried[i]]
    ]
    for (_, i, j) in sort!(edges; by = edge -> -edge[1], alg = MergeSort)
        small, big = t.costs[find(i)] < t.costs[find(j)] ? (find(i), find(j)) : (find(j), find(i))
        t.costs[small] < large && (leader[small] = big)
    end
    return map(find, eachindex(leader))
end

"A search that moves only the parts that are their own `leader`."
function Search(t::Timeline, leader::Vector{Int})
    neighbours, weights = Vector{Link}[Link[] for _ in leader], zeros(length(leader))
    for i in eachindex(leader)
        weights[leader[i]] += t.costs[i]
        for link in Link[t.inputs[i]; t.carried[i]]
            a, b = leader[i], leader[link.part]
            a == b && continue
            push!(neighbours[a], Link(b, link.cost))
            push!(neighbours[b], Link(a, link.cost))
        end
    end
    return Search(t, neighbours, accumulate(+, map(sqrt, weights)), Int[], 0)
end

"A number in [0, 1)."
draw!(search::Search)::Float64 = (IR.mix(0, search.draws += 1) >>> 11) * 2.0^-53

"A random part. Costlier ones are likelier."
function draw_part!(search::Search)::Int
    return searchsortedfirst(search.weights, draw!(search) * search.weights[end])
end

"Move `part` to `lane`, with those on its own lane that it is linked to, costly links more often."
function move_group!(search::Search, chosen::Vector{Int}, part::Int, lane::Int)::Nothing
    home, group, most = chosen[part], empty!(search.group), 1 + floor(Int, 24draw!(search)^2)
    scale = search.timeline.costs[part] * 0.1draw!(search) + 10
    push!(group, part)
    chosen[part], at = lane, 0
    while (at += 1) <= length(group) < most
        for link in search.neighbours[group[at]]
            if chosen[link.part] == home && draw!(search) * (link.cost + scale) < link.cost
                push!(group, link.part)
                chosen[link.part] = lane
            end
        end
    end
    return nothing
end

"Change the lanes or the order a little. `start` is when each part ran before the change."
function vary!(
    search::Search,
    chosen::Vector{Int},
    urgency::Vector{Float64},
    start::Vector{Float64},
)
    t, part, kind = search.timeline, draw_part!(search), draw!(search)
    kind < 0.15 && return urgency[part] += (draw!(search) - 0.5) * 0.2t.urgency[1 + part ÷ 2]
    lanes, home = length(t.free_at), chosen[part]
    lane = mod1(home + 1 + floor(Int, draw!(search) * (lanes - 1)), lanes)
    # Usually a part of similar cost and start is swapped the other way, to keep the lanes balanced.
    partner, distance = 0, Inf
    for _ in 1:(kind < 0.45 ? 0 : 16)
        other = draw_part!(search)
        apart = abs(start[other] - start[part]) + 3abs(t.costs[other] - t.costs[part])
        chosen[other] == lane && apart < distance && ((partner, distance) = (other, apart))
    end
    move_group!(search, chosen, part, lane)
    return partner == 0 || move_group!(search, chosen, partner, home)
end

"Anneal from the timeline's present lanes, and leave it at the best that was found."
function anneal!(
    t::Timeline,
    leader::Vector{Int},
    urgency::Vector{Float64},
    rounds::Int,
    initial_temperature::Float64,
)::Float64
    search, chosen = Search(t, leader), t.lane[leader]
    current = lowest = simulate!(t, chosen, urgency)
    best, trial, start = map(copy, (chosen, urgency)), map(copy, (chosen, urgency)), copy(t.start)
    for round in 1:rounds
        foreach(copyto!, trial, (chosen, urgency))
        vary!(search, trial..., start)
        foreach(i -> trial[1][i] = trial[1][leader[i]], eachindex(leader))
        score = simulate!(t, trial...)
        temperature = initial_temperature * lowest * (1 - round / rounds)^2
        score <= current - temperature * log(draw!(search)) || continue
        foreach(copyto!, (chosen, urgency, start), (trial..., t.start))
        current = score
        score < lowest && (lowest = score; foreach(copyto!, best, trial))
    end
    copyto!(urgency, best[2])
    return simulate!(t, best...)
end

"Improve a timeline: first by whole groups of parts, and then by any. Returns its estimate."
function refine!(t::Timeline, effort::Int)::Float64
    count, urgency = length(t.costs), copy(t.urgency)
    rounds = min(effort ÷ count, 40count) ÷ 2
    anneal!(t, leaders(t), urgency, rounds, 0.04)
    return anneal!(t, collect(1:count), urgency, rounds, 0.001)
end
