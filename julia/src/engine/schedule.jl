# Instructions, or ranges of their units, are dealt to lanes ahead of time. A lane is what one thread
# normally runs. Dealing them once keeps each array in one core's cache from step to step.

"Estimated nanoseconds for one core to see that another is done, and to fetch a byte from it."
const SIGNAL_COST = 150.0
const BYTE_COST = 0.025

"Some units of an instruction."
mutable struct Part
    const instruction::Instruction
    const from::Int
    const to::Int
    const cost::Float64
    # The parts that it must wait for, with the bytes that it gets from each.
    const inputs::Dict{Part, Int}
    lane::Int
    start::Float64
    finish::Float64
end

function parts_of(instruction::Instruction, count::Int)::Vector{Part}
    units = instruction.units
    count = min(count, units)
    cost = instruction.setup + instruction.cost / count
    return Part[
        Part(instruction, (i - 1) * units ÷ count, i * units ÷ count, cost, Dict(), 1, 0, 0)
        for i in 1:count
    ]
end

struct Touch
    part::Part
    bytes::UnitRange{Int}
    writes::Bool
end

"Make each part wait for the earlier ones that touch the same memory, unless both only read it."
function find_inputs!(parts::Vector{Part})::Vector{Part}
    history = Dict{Tuple{Int, Int}, Vector{Touch}}()
    for part in parts
        empty!(part.inputs)
        for access in part.instruction.accesses
            buffer, bytes = buffer_of(access.view), footprint(access, part.from, part.to)
            touches = get!(() -> Touch[], history, (buffer.slot, buffer.offset))
            for old in touches
                (old.writes || access.writes) && old.part.instruction !== part.instruction ||
                    continue
                shared = length(intersect(old.bytes, bytes))
                shared > 0 || continue
                # No kernel moves more than its time allows, whatever range its accesses span.
                moved = min(shared, round(Int, 64min(part.cost, old.part.cost)))
                part.inputs[old.part] = max(get(part.inputs, old.part, 0), moved)
            end
            push!(touches, Touch(part, bytes, access.writes))
        end
    end
    return parts
end

"For each lane: when a part's inputs would be there, and what fetching them would cost."
function arrivals(part::Part, lanes::Int)::Vector{Tuple{Float64, Float64}}
    return map(1:lanes) do lane
        ready, fetch = 0.0, 0.0
        for (input, bytes) in part.inputs
            foreign = input.lane != lane
            ready, fetch = max(ready, input.finish + foreign * SIGNAL_COST),
                fetch + foreign * bytes * BYTE_COST
        end
        return ready, fetch
    end
end

"""
Give each part a lane and a time, and return them by time. Next is always the part and lane with the
longest way still to go, less the time at which it could start (Sih and Lee 1993).
"""
function deal!(parts::Vector{Part}, lanes::Int)::Vector{Part}
    index = Dict{Part, Int}(part => i for (i, part) in enumerate(parts))
    followers, remaining = Vector{Int}[Int[] for _ in parts], Float64[part.cost for part in parts]
    for i in length(parts):-1:1, input in keys(parts[i].inputs)
        push!(followers[index[input]], i)
        remaining[index[input]] = max(remaining[index[input]], input.cost + remaining[i])
    end
    waiting, free_at, dealt = Int[length(part.inputs) for part in parts], zeros(lanes), Part[]
    ready = Pair{Int, Vector{Tuple{Float64, Float64}}}[
        i => arrivals(parts[i], lanes)
        for i in findall(==(0), waiting)
    ]
    while !isempty(ready)
        best, choice, lane = -Inf, 0, 0
        for (r, (i, options)) in enumerate(ready), (l, (at, fetch)) in enumerate(options)
            # Idle time and fetching are lost for good, so they count for more than a late start.
            score = remaining[i] - max(at, free_at[l]) - 4max(0, at - free_at[l]) - 4fetch
            score > best && ((best, choice, lane) = (score, r, l))
        end
        i, options = popat!(ready, choice)
        part, (at, fetch) = parts[i], options[lane]
        part.lane, part.start = lane, max(at, free_at[lane])
        part.finish = free_at[lane] = part.start + fetch + part.cost
        push!(dealt, part)
        for next in followers[i]
            (waiting[next] -= 1) == 0 && push!(ready, next => arrivals(parts[next], lanes))
        end
    end
    return sort!(dealt; by = part -> part.start, alg = MergeSort)
end

duration(parts::Vector{Part})::Float64 = maximum(part -> part.finish, parts; init = 0.0)

function schedule_with(
    instructions::Vector{Instruction},
    divided::Set{Instruction},
    lanes::Int,
)::Vector{Part}
    parts = Part[]
    foreach(
        instruction -> append!(parts, parts_of(instruction, instruction in divided ? lanes : 1)),
        instructions,
    )
    return deal!(find_inputs!(parts), lanes)
end

"The instructions during which the other lanes are mostly idle."
function lonely(parts::Vector{Part}, lanes::Int)::Vector{Instruction}
    overlap(a::Part, b::Part) = a === b ?
        0.0 :
        max(0.0, min(a.finish, b.finish) - max(a.start, b.start))
    company(a::Part) = sum(b -> overlap(a, b), parts) / ((lanes - 1) * (a.finish - a.start))
    return Instruction[
        part.instruction
        for part in parts
        if is_divisible(part.instruction) && company(part) < 0.6
    ]
end

is_divisible(instruction::Instruction)::Bool = instruction.units > 1 &&
    instruction.cost > 10SIGNAL_COST

"The best schedule found for a number of lanes: dividing nothing, what runs alone, or all that is large."
function schedule_on(instructions::Vector{Instruction}, lanes::Int)::Vector{Part}
    divided = Set{Instruction}()
    best = latest = schedule_with(instructions, divided, lanes)
    lanes == 1 && return best
    for round in 1:4
        more = round < 4 ? lonely(latest, lanes) : filter(is_divisible, instructions)
        issubset(more, divided) && continue
        latest = schedule_with(instructions, union!(divided, more), lanes)
        duration(latest) < duration(best) && (best = latest)
    end
    return best
end

"A schedule on up to `threads` lanes. More lanes are used only while they gain a tenth or more."
function best_schedule(instructions::Vector{Instruction}, threads::Int)::Vector{Part}
    best, lanes = schedule_on(instructions, 1), 1
    # Waking a thread costs about as much as a step this short.
    while lanes < threads && duration(best) > 10_000
        lanes = min(2lanes, threads)
        wider = schedule_on(instructions, lanes)
        duration(wider) + 4SIGNAL_COST < 0.9duration(best) || break
        best = wider
    end
    return best
end
