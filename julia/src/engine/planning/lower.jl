# Lowering: groups of nodes become instructions. Fused groups are lowered by `lower_map.jl`, and
# every other operation by the `view` or the `kernel` of its record, which call the functions of
# this file.

"The state of lowering one step. Every result gets a buffer of its own, to be placed later."
struct Lowering
    width::Int
    needs::Needs
    uses::Uses
    "The flag that holds on a call's first step. What it guards is kept for the later steps."
    is_first::Node
    "For each elementwise node that only a concatenation reads, that concatenation."
    joins::Dict{Node, Node}
    instructions::Vector{Instruction}
    views::Dict{Node, View}
    "The results of each node that has several."
    tuples::Dict{Node, Vector{View}}
    "Dense copies of strided views."
    copies::Dict{Node, View}
    writers::Dict{Buffer, Vector{Instruction}}
    constants::Vector{UInt8}
end

function Lowering(width::Int, roots::Vector{Node}, needs::Needs, is_first::Node)
    uses = IR.use_counts(roots)
    joins = joined_parts(roots, needs, uses)
    return Lowering(width, needs, uses, is_first, joins, [], Dict(), Dict(), Dict(), Dict(), [])
end

is_hoisted(l::Lowering, instruction::Instruction)::Bool = (l.is_first => true) in instruction.guards

function writers_of(l::Lowering, buffer::Buffer)::Vector{Instruction}
    return get(() -> Instruction[], l.writers, buffer)
end

"A new dense buffer."
function temporary(l::Lowering, type::DataType, dims::Shape)::View
    # Until the arena is laid out, the offset only tells buffers apart.
    buffer = Buffer(prod(dims) * sizeof(type), ARENA_SLOT, length(l.writers), 0)
    l.writers[buffer] = Instruction[]
    return dense_view(Address(buffer, 0), type, dims)
end

temporary(l::Lowering, node::Node)::View = temporary(l, node.type, node.dims)

"Refuse an access that reaches outside its buffer, which only a faulty lowering can make."
function check_bounds(access::Access)::Nothing
    bytes, size = footprint(reading(access.view), 0, 0), buffer_of(access.view).bytes
    0 <= first(bytes) && last(bytes) < size && return nothing
    throw(HotLoopError("An instruction touches bytes $bytes of $size. This is a fault in hotloop."))
end

"Add an instruction that runs whenever `node` is needed."
function emit!(l::Lowering, instruction::Instruction, node::Union{Node, Nothing})::Instruction
    IR.verifies_passes() && foreach(check_bounds, instruction.accesses)
    flag = node === nothing ? nothing : l.needs[node]
    flag === nothing || push!(instruction.guards, flag => true)
    flag === l.is_first && (instruction.cost /= 16)
    for access in instruction.accesses
        access.writes || follow_writers!(l, instruction, buffer_of(access.view))
    end
    for access in instruction.accesses
        access.writes && push!(writers_of(l, buffer_of(access.view)), instruction)
    end
    push!(l.instructions, instruction)
    return instruction
end

function emit_copy!(l::Lowering, to::View, from::View, node::Union{Node, Nothing})::Instruction
    return emit!(l, copy_instruction(to, from, l.width), node)
end

"A new buffer for `node`, filled by the one instruction that `instruction(buffer)` returns."
function computed!(@nospecialize(instruction), l::Lowering, node::Node)::View
    result = temporary(l, node)
    emit!(l, instruction(result)::Instruction, node)
    return result
end

"A new dense buffer that holds `source`."
function copied!(l::Lowering, source::View, node::Node)::View
    target = temporary(l, source.type, source.dims)
    emit_copy!(l, target, source, node)
    return target
end

"A number or an array, stored among the program's constants."
function constant_view(l::Lowering, type::DataType, dims::Shape, @nospecialize(values))::View
    append!(l.constants, zeros(UInt8, mod(-length(l.constants), 8)))
    buffer = Buffer(prod(dims) * sizeof(type), CONSTANT_SLOT, length(l.constants), 0)
    bytes = IOBuffer()
    write(bytes, values)
    append!(l.constants, take!(bytes))
    return dense_view(Address(buffer, 0), type, dims)
end

"Where a node's value is. Its group must have been lowered."
function view_of(l::Lowering, node::Node)::View
    haskey(l.views, node) && return l.views[node]
    view = IR.operation(node).view
    view === nothing && throw(HotLoopError("$node is used where it has no value."))
    return l.views[node] = view(l, node)::View
end

"Where a node's value is, with its elements in order. A strided view is copied, once."
function dense_view_of(l::Lowering, node::Node)::View
    view = view_of(l, node)
    return is_dense(view) ? view : get!(() -> copied!(l, view, node), l.copies, node)
end

"Whether the engine runs a node as it stands, and not by its decomposition."
function has_lowering(node::Node)::Bool
    (; elementwise, view, kernel) = IR.operation(node)
    return elementwise || view !== nothing || kernel !== nothing
end

function lower!(l::Lowering, group::Group)::Nothing
    node = group.nodes[1]
    (is_elementwise(node) || length(group.nodes) > 1) && return lower_map!(l, group)
    kernel = IR.operation(node).kernel
    kernel === nothing && throw(HotLoopError("The native engine has no kernel for `$(node.op)`."))
    lowered = kernel(l, node)
    IR.is_tuple(node) ? (l.tuples[node] = lowered) : (l.views[node] = lowered)
    return nothing
end

"Make an instruction read a flag first, and do nothing unless it is `expected`."
function add_condition!(l::Lowering, instruction::Instruction, flag::View, expected::Bool)::Nothing
    condition = Condition(flag.address, expected)
    condition in instruction.conditions && return nothing
    push!(instruction.conditions, condition)
    push!(instruction.accesses, reading(flag))
    foreach(writer -> push!(writer.followers, instruction), writers_of(l, buffer_of(flag)))
    return nothing
end

"Turn guards into conditions. A flag may be lowered after what it guards, so this comes last."
function resolve_guards!(l::Lowering)::Nothing
    for instruction in l.instructions, (flag, expected) in instruction.guards
        add_condition!(l, instruction, view_of(l, flag), expected)
    end
    return nothing
end
