# Instructions in parts that lanes can run, and what each part must wait for.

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

# No kernel moves more than its time allows, whatever range its accesses span.
function moved_bytes(part::Part, bytes::UnitRange{Int}, old::Touch)::Int
    return min(length(intersect(old.bytes, bytes)), round(Int, 64min(part.cost, old.part.cost)))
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
                moved = moved_bytes(part, bytes, old)
                moved > 0 || continue
                part.inputs[old.part] = max(get(part.inputs, old.part, 0), moved)
            end
            push!(touches, Touch(part, bytes, access.writes))
        end
    end
    return parts
end

"For each part: the parts that wrote what it reads of the state, on the step before."
function carried_inputs(parts::Vector{Part})::Vector{Dict{Part, Int}}
    written = Dict{Int, Vector{Touch}}()
    for part in parts, access in part.instruction.accesses
        slot = buffer_of(access.view).slot
        access.writes && slot > LAST_STEP_SLOT || continue
        touch = Touch(part, footprint(access, part.from, part.to), true)
        push!(get!(() -> Touch[], written, slot), touch)
    end
    return map(parts) do part
        inputs = Dict{Part, Int}()
        for access in part.instruction.accesses, old in get(
                () -> Touch[],
                written,
                buffer_of(access.view).slot,
            )
            moved = moved_bytes(part, footprint(access, part.from, part.to), old)
            moved > 0 &&
                !haskey(part.inputs, old.part) &&
                old.part !== part &&
                (inputs[old.part] = moved)
        end
        return inputs
    end
end
