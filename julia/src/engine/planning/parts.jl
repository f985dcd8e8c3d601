# Dependence analysis. An instruction is split into parts that threads can run separately, and a
# part must wait for each earlier one that touches the same bytes, unless both only read them.

"A range of an instruction's units of work, with the lane and times that the schedule gives it."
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

"The bytes of a buffer that a part reads or writes."
struct Touch
    part::Part
    bytes::UnitRange{Int}
    # Whether it stands for all earlier touches of the buffer. See `add_barrier!`.
    is_barrier::Bool
end

"The touches of one block of memory that later parts may have to wait for."
mutable struct History
    const reads::Vector{Touch}
    const writes::Vector{Touch}
    # The instructions that have written since the last barrier.
    writers::Int
end

"""
How many instructions may write a block before its history is cut short. Comparing each touch with
all earlier ones would be quadratic for a block that a long program reuses, or fills in many slices.
"""
const MOST_WRITERS = 64

"The bytes that `part` gets from `old`. No kernel moves more than its time allows."
function moved_bytes(part::Part, bytes::UnitRange{Int}, old::Touch)::Int
    return min(length(intersect(old.bytes, bytes)), round(Int, 64min(part.cost, old.part.cost)))
end

"Make `part` wait for those of `touches` that overlap `bytes`."
function wait_for!(part::Part, bytes::UnitRange{Int}, touches::Vector{Touch})::Nothing
    for old in touches
        # The parts of one instruction are independent, even where their strided ranges overlap.
        is_independent = old.part.instruction === part.instruction && !old.is_barrier
        (is_independent || old.part === part) && continue
        moved = moved_bytes(part, bytes, old)
        moved > 0 && (part.inputs[old.part] = max(get(part.inputs, old.part, 0), moved))
    end
    return nothing
end

"Make `part` wait for the whole history, so that later parts need only wait for `part`."
function add_barrier!(history::History, part::Part)::Nothing
    for touches in (history.reads, history.writes)
        foreach(old -> old.part === part || get!(part.inputs, old.part, 0), touches)
        empty!(touches)
    end
    push!(history.writes, Touch(part, 0:(typemax(Int) - 1), true))
    history.writers = 0
    return nothing
end

"Whether a part's `bytes` of an access are all touched, and by no other part of its instruction."
function owns(part::Part, access::Access, bytes::UnitRange{Int})::Bool
    is_apart(from::Int, to::Int) = from == to || isdisjoint(footprint(access, from, to), bytes)
    return is_dense(access.view) &&
        is_apart(0, part.from) &&
        is_apart(part.to, part.instruction.units)
end

"What is left of a touch once `bytes` are taken from its ends."
function without_ends(old::Touch, bytes::UnitRange{Int})::Touch
    from = first(old.bytes) in bytes ? last(bytes) + 1 : first(old.bytes)
    to = last(old.bytes) in bytes ? first(bytes) - 1 : last(old.bytes)
    return Touch(old.part, from:to, old.is_barrier)
end

"Forget the bytes that `part` has waited for and overwrites. Later parts need only wait for it."
function forget_overwritten!(history::History, part::Part, bytes::UnitRange{Int})::Nothing
    for touches in (history.reads, history.writes)
        map!(
            old -> haskey(part.inputs, old.part) ? without_ends(old, bytes) : old,
            touches,
            touches,
        )
        filter!(old -> !isempty(old.bytes), touches)
    end
    history.writers = min(history.writers, length(history.writes))
    return nothing
end

"Set the `inputs` of each of `parts`, which are in an order that is correct on one thread."
function find_inputs!(parts::Vector{Part})::Vector{Part}
    histories = Dict{Tuple{Int, Int}, History}()
    for part in parts
        empty!(part.inputs)
        for access in part.instruction.accesses
            buffer, bytes = buffer_of(access.view), footprint(access, part.from, part.to)
            history = get!(() -> History([], [], 0), histories, (buffer.slot, buffer.offset))
            wait_for!(part, bytes, history.writes)
            if access.writes
                wait_for!(part, bytes, history.reads)
                owns(part, access, bytes) && forget_overwritten!(history, part, bytes)
                history.writers += part.from == 0
                history.writers > MOST_WRITERS && add_barrier!(history, part)
            end
            push!(access.writes ? history.writes : history.reads, Touch(part, bytes, false))
        end
    end
    return parts
end

"""
For each part, the parts that wrote the state that it reads, on the step before. These only steer
the schedule towards keeping a state in one core's cache, so a state's last few writers are enough.
"""
function carried_inputs(parts::Vector{Part})::Vector{Dict{Part, Int}}
    written, none = Dict{Int, Vector{Touch}}(), Touch[]
    for part in parts, access in part.instruction.accesses
        slot = buffer_of(access.view).slot
        access.writes && slot > LAST_STEP_SLOT || continue
        touches = get!(() -> Touch[], written, slot)
        push!(touches, Touch(part, footprint(access, part.from, part.to), false))
        length(touches) > MOST_WRITERS && popfirst!(touches)
    end
    return map(parts) do part
        inputs = Dict{Part, Int}()
        for access in part.instruction.accesses
            bytes = footprint(access, part.from, part.to)
            for old in get(written, buffer_of(access.view).slot, none)
                (old.part === part || haskey(part.inputs, old.part)) && continue
                moved = moved_bytes(part, bytes, old)
                moved > 0 && (inputs[old.part] = moved)
            end
        end
        return inputs
    end
end
