# Placing results. A state is updated in place if every read of its old value can come first, and is
# double-buffered otherwise. Outputs are computed straight into the caller's arrays. A port's *home*
# is the caller's array for it.

function port_view(port::Port, index::Int)::View
    bytes = length(port.node) * sizeof(port.node.type)
    buffer = Buffer(bytes, port_slot(index), 0, IR.is_per_step(port) ? bytes : 0)
    return dense_view(Address(buffer, 0), port.node.type, port.node.dims)
end

"A port's new value, as the whole of a temporary buffer."
function own_buffer!(l::Lowering, node::Node)::View
    view = view_of(l, node)
    is_kept = any(writer -> is_hoisted(l, writer), writers_of(l, buffer_of(view)))
    buffer_of(view).slot == ARENA_SLOT && is_whole(view) && !is_kept && return view
    result = temporary(l, node)
    emit_copy!(l, result, view, l.needs[node] === l.is_first ? nothing : node)
    return result
end

function move_to!(buffer::Buffer, home::Buffer)::Nothing
    buffer.slot, buffer.offset, buffer.step_bytes = home.slot, home.offset, home.step_bytes
    return nothing
end

"Whether any of `targets` must wait for one of `sources`."
function leads_to(sources::Vector{Instruction}, targets::Vector{Instruction})::Bool
    seen, stack, wanted = Set{Instruction}(), copy(sources), Set{Instruction}(targets)
    while !isempty(stack)
        for next in pop!(stack).followers
            next in wanted && return true
            next in seen || (push!(seen, next); push!(stack, next))
        end
    end
    return false
end

"Whether an instruction only copies all of `old` to all of `new`."
function is_carry_over(instruction::Instruction, new::Buffer, old::Buffer)::Bool
    instruction.kernel isa Copy || return false
    source, target = instruction.accesses[1].view, instruction.accesses[2].view
    return buffer_of(source) === old &&
        buffer_of(target) === new &&
        is_whole(source) &&
        is_whole(target)
end

"""
The second buffer of a double-buffered state. A step writes the new value there, and if its checks
pass, the run swaps the addresses in `slot` and `home`. Only a run's last step may need to copy.
"""
struct Shadow
    slot::Int
    home::Int
    bytes::Int
end

"The flags in `LAST_STEP_SLOT`, by their offset."
const IS_LAST, COPIES_HOME, IS_FIRST = 0, 1, 2

function step_flag(offset::Int)::View
    return dense_view(Address(Buffer(3, LAST_STEP_SLOT, 0, 0), offset), Bool, Int[])
end

"Make `new` the second buffer of `old`. Returns the copy to `old` that a run's last step may need."
function shadow!(l::Lowering, new::View, old::View, shadows::Vector{Shadow}, slot::Int)::Instruction
    buffer, usual = buffer_of(new), copy_instruction(old, new, l.width)
    push!(shadows, Shadow(slot, buffer_of(old).slot, buffer.bytes))
    buffer.slot, buffer.offset = slot, 0
    rare = Instruction(usual.kernel, usual.accesses, usual.units, usual.cost / 8, -20)
    add_condition!(l, emit!(l, rare, nothing), step_flag(COPIES_HOME), true)
    return rare
end

"The instructions that access each buffer, in order."
function users_by_buffer(instructions::Vector{Instruction})::Dict{Buffer, Vector{Instruction}}
    users = Dict{Buffer, Vector{Instruction}}()
    for instruction in instructions, access in instruction.accesses
        found = get!(() -> Instruction[], users, buffer_of(access.view))
        (isempty(found) || found[end] !== instruction) && push!(found, instruction)
    end
    return users
end

"Whether an instruction reads `buffer`. A writer that does so waits for all the earlier writers."
function reads(instruction::Instruction, buffer::Buffer)::Bool
    return any(access -> !access.writes && buffer_of(access.view) === buffer, instruction.accesses)
end

"Make `reader` wait for all that have written `buffer`, with few edges for a chain of updates."
function follow_writers!(l::Lowering, reader::Instruction, buffer::Buffer)::Nothing
    for writer in Iterators.reverse(writers_of(l, buffer))
        push!(writer.followers, reader)
        reads(writer, buffer) && break
    end
    return nothing
end

"""
Make `new` the next value of the state `old`. Whatever writes the state runs after the `readers` of
the old value, and only if `passed` holds. Copies that become needless are added to `dropped`.
"""
function store_state!(
    l::Lowering,
    new::View,
    old::View,
    readers::Vector{Instruction},
    passed::Union{View, Nothing},
    dropped::Set{Instruction},
    shadows::Vector{Shadow},
    ports::Int,
)::Nothing
    buffer, home = buffer_of(new), buffer_of(old)
    carried = filter(writer -> is_carry_over(writer, buffer, home), writers_of(l, buffer))
    writers = setdiff(writers_of(l, buffer), carried)
    earlier = setdiff(readers, writers_of(l, buffer))
    blockers = passed === nothing ? earlier : Instruction[earlier; writers_of(l, buffer_of(passed))]
    overwrites = all(w -> can_overwrite(w.kernel, buffer, home), intersect(writers, readers))
    if buffer.slot == ARENA_SLOT && overwrites && !leads_to(writers, blockers)
        move_to!(buffer, home)
        union!(dropped, carried)
    elseif buffer.slot == ARENA_SLOT
        slot = port_slot(ports + length(shadows) + 1)
        writers, earlier = [shadow!(l, new, old, shadows, slot)], readers
    else
        writers, earlier = [emit_copy!(l, old, new, nothing)], readers
    end
    for (i, writer) in enumerate(writers)
        waits_already = i > 1 && reads(writer, buffer)
        waits_already || foreach(reader -> push!(reader.followers, writer), earlier)
        passed === nothing || add_condition!(l, writer, passed, true)
    end
    return nothing
end

"The instructions, each after all that it waits for, and otherwise in their given order."
function in_order(instructions::Vector{Instruction})::Vector{Instruction}
    waiting = Dict{Instruction, Int}(instruction => 0 for instruction in instructions)
    for instruction in instructions, next in unique!(instruction.followers)
        waiting[next] += 1
    end
    ordered, passed_over = Instruction[], Set{Instruction}()
    for instruction in instructions
        waiting[instruction] > 0 && (push!(passed_over, instruction); continue)
        ready = [instruction]
        while !isempty(ready)
            push!(ordered, popfirst!(ready))
            for next in ordered[end].followers
                (waiting[next] -= 1) == 0 && next in passed_over && push!(ready, next)
            end
        end
    end
    length(ordered) == length(instructions) || error("the instructions form a cycle")
    return ordered
end

"""
A step's instructions in an order that is correct on one thread, and the memory that they refer to.
"""
struct Code
    instructions::Vector{Instruction}
    constants::Vector{UInt8}
    verdict::Union{Address, Nothing}
    shadows::Vector{Shadow}
    "The temporaries that are read after the step that wrote them."
    pinned::Set{Buffer}
end

"The buffers that hoisted instructions write, and others read."
function hoisted_results(l::Lowering)::Set{Buffer}
    hoisted, others = Set{Buffer}(), Set{Buffer}()
    for instruction in l.instructions, access in instruction.accesses
        is_hoisted(l, instruction) || push!(others, buffer_of(access.view))
        is_hoisted(l, instruction) && access.writes && push!(hoisted, buffer_of(access.view))
    end
    return intersect!(hoisted, others)
end

function compile_step(program::Program, width::Int)::Code
    program = IR.with_roots(program, match_patterns(IR.roots(program)))
    roots = IR.roots(program)
    isempty(roots) && return Code(Instruction[], UInt8[], nothing, Shadow[], Set{Buffer}())
    is_first, is_last = (IR.input(roots[1].graph, Bool, Int[]) for _ in 1:2)
    wanted = Union{Node, Nothing}[p.role === :final ? is_last : nothing for p in program.ports]
    append!(wanted, fill(nothing, length(program.checks)))
    settings = Set{Node}(port.node for port in program.ports if port.role === :hyper)
    needs = demand(roots, wanted)
    # Without a state or data, a program is a plain function, which is called for one step.
    any(port -> port.role in (:state, :data), program.ports) &&
        hoist!(needs, roots, settings, is_first)
    l = Lowering(width, roots, needs, is_first)

    homes = View[port_view(port, index) for (index, port) in enumerate(program.ports)]
    l.views[is_first], l.views[is_last] = step_flag(IS_FIRST), step_flag(IS_LAST)
    for (port, home) in zip(program.ports, homes)
        IR.is_output(port) || (l.views[port.node] = home)
    end
    foreach(group -> lower!(l, group), fusion_groups(roots, l.needs, l.joins))

    verdict = passed = nothing
    if !isempty(program.checks)
        result = temporary(l, Bool, [VERDICT_BYTES])
        flags = View[view_of(l, check.flag) for check in program.checks]
        emit!(l, verdict_instruction(result, flags), nothing)
        verdict, passed = result.address, dense_view(passed_flag(result.address), Bool, Int[])
    end
    states = findall(port -> port.role === :state && port.update !== port.node, program.ports)
    outputs = findall(IR.is_output, program.ports)
    written = Int[states; outputs]
    results = Dict{Int, View}(i => own_buffer!(l, program.ports[i].update) for i in written)
    resolve_guards!(l)

    dropped, shadows, users = Set{Instruction}(), Shadow[], users_by_buffer(l.instructions)
    for i in states
        readers = get(() -> Instruction[], users, buffer_of(homes[i]))
        store_state!(l, results[i], homes[i], readers, passed, dropped, shadows, length(homes))
    end
    for i in outputs
        if buffer_of(results[i]).slot == ARENA_SLOT
            move_to!(buffer_of(results[i]), buffer_of(homes[i]))
        else
            copy = emit_copy!(l, homes[i], results[i], nothing)
            program.ports[i].role === :final && add_condition!(l, copy, l.views[is_last], true)
        end
    end
    instructions, pinned = filter!(!in(dropped), in_order(l.instructions)), hoisted_results(l)
    verdict === nothing || push!(pinned, verdict.buffer)
    return Code(instructions, l.constants, verdict, shadows, pinned)
end
