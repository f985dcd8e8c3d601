# Static scheduling. Instructions, or parts of them, are assigned to lanes when a program is
# planned. A lane is what one thread normally runs, so each array stays in one core's cache from
# step to step.

"Parts, and the lane and times of each."
struct Schedule
    parts::Vector{Part}
    timeline::Timeline
    "Estimated nanoseconds for a step."
    duration::Float64
end

function Schedule(instructions::Vector{Instruction}, divided::Set{Instruction}, lanes::Int)
    parts = Part[]
    for instruction in instructions
        append!(parts, parts_of(instruction, instruction in divided ? lanes : 1))
    end
    t = Timeline(find_inputs!(parts), lanes)
    return Schedule(parts, t, simulate!(t, zeros(Int, length(parts)), t.urgency))
end

"""
The schedule in which lane `i` takes part `i` of every divisible instruction. Units follow the batch
where there is one, so each core keeps its own examples from the first layer to the last.
"""
function side_by_side(instructions::Vector{Instruction}, lanes::Int)::Schedule
    divided = Set{Instruction}(filter(is_divisible, instructions))
    (; parts, timeline), chosen = Schedule(instructions, divided, lanes), Int[]
    for part in parts
        is_whole = part.to - part.from == part.instruction.units
        push!(chosen, is_whole ? 0 : part.from == 0 ? 1 : chosen[end] + 1)
    end
    return Schedule(parts, timeline, simulate!(timeline, chosen, timeline.urgency))
end

"""
The share of its estimate at which the schedule by batch is compared. Its lanes do the same work, so
they stay balanced however wrong the estimates are.
"""
const BATCH_PREFERENCE = 0.93

function refined(s::Schedule, effort::Int)::Schedule
    return Schedule(s.parts, s.timeline, refine!(s.timeline, effort))
end

"Whether an instruction is long enough that splitting it could pay for the signals."
function is_divisible(instruction::Instruction)::Bool
    return instruction.units > 1 && instruction.cost > 5SIGNAL_COST
end

"The function `time -> sum(max(0, time - t) for t in times)`, which takes logarithmic time."
function time_since(times::Vector{Float64})
    sorted = sort(times)
    sums = pushfirst!(accumulate(+, sorted), 0.0)
    return function (time::Float64)
        count = searchsortedlast(sorted, time)
        return count * time - sums[count + 1]
    end
end

"For each interval, the total time by which the others overlap it."
function overlaps(start::Vector{Float64}, finish::Vector{Float64})::Vector{Float64}
    since_starts, since_finishes = time_since(start), time_since(finish)
    busy_until(time::Float64) = since_starts(time) - since_finishes(time)
    return Float64[busy_until(b) - busy_until(a) - (b - a) for (a, b) in zip(start, finish)]
end

"The divisible instructions during which the other lanes are busy for less than 60% of the time."
function bottlenecks(s::Schedule)::Vector{Instruction}
    (; start, finish, free_at) = s.timeline
    found, other_lanes = Instruction[], length(free_at) - 1
    for (i, busy) in enumerate(overlaps(start, finish))
        instruction = s.parts[i].instruction
        leaves_idle = busy < 0.6 * other_lanes * (finish[i] - start[i])
        leaves_idle && is_divisible(instruction) && push!(found, instruction)
    end
    return found
end

"""
The best schedule found for a number of lanes. It tries splitting no instruction, then the
[`bottlenecks`](@ref) of the previous try (twice), then every divisible instruction, and last
[`side_by_side`](@ref).
"""
function schedule_on(instructions::Vector{Instruction}, lanes::Int)::Schedule
    divided = Set{Instruction}()
    best = latest = refined(Schedule(instructions, divided, lanes), SEARCH_EFFORT)
    for round in 1:3
        more = round < 3 ? bottlenecks(latest) : filter(is_divisible, instructions)
        issubset(more, divided) && continue
        latest = Schedule(instructions, union!(divided, more), lanes)
        latest.duration < 1.15best.duration && (latest = refined(latest, SEARCH_EFFORT ÷ 2))
        latest.duration < best.duration && (best = latest)
    end
    even = side_by_side(instructions, lanes)
    return BATCH_PREFERENCE * even.duration < best.duration ? even : best
end

"The schedule for one thread. Each part follows its inputs closely, while those are in the cache."
function depth_first(instructions::Vector{Instruction})::Vector{Part}
    parts = Part[only(parts_of(instruction, 1)) for instruction in instructions]
    t, ordered, time = Timeline(find_inputs!(parts), 1), Part[], 0.0
    waiting = map(length, t.inputs)
    ready = reverse!(findall(==(0), waiting))
    while !isempty(ready)
        i = pop!(ready)
        parts[i].start, parts[i].finish = time, time + parts[i].cost
        time = parts[i].finish
        push!(ordered, parts[i])
        append!(ready, Int[next for next in t.followers[i] if (waiting[next] -= 1) == 0])
    end
    return ordered
end

"Estimated nanoseconds for a step on one thread."
function serial_cost(instructions::Vector{Instruction})::Float64
    return sum(instruction -> instruction.setup + instruction.cost, instructions; init = 0.0)
end

"""
Parts with their lanes and times, in order of time, for up to `threads` lanes. More lanes are used
only while they gain a tenth or more. For a short step any gain will do, since a run tries both
ways.
"""
function best_schedule(instructions::Vector{Instruction}, threads::Int)::Vector{Part}
    best, lanes = nothing, 1
    duration = serial_cost(instructions)
    # Waking a thread costs about as much as a step this short.
    while lanes < threads && duration > 10_000
        lanes = min(2lanes, threads)
        wider = schedule_on(instructions, lanes)
        wider.duration < (best === nothing && is_short(duration) ? 1.0 : 0.9) * duration || break
        best, duration = wider, wider.duration
    end
    best === nothing && return depth_first(instructions)
    t = best.timeline
    for (i, part) in enumerate(best.parts)
        part.lane, part.start, part.finish = t.lane[i], t.start[i], t.finish[i]
    end
    return sort(best.parts; by = part -> part.start, alg = MergeSort)
end
