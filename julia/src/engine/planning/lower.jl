"Turns groups of nodes into instructions. Every result gets a buffer of its own, to be placed later."
struct Lowering
    width::Int
    needs::Dict{Node, Union{Node, Nothing}}
    uses::Uses
    instructions::Vector{Instruction}
    views::Dict{Node, View}
    "Dense copies of views that aren't."
    copies::Dict{Node, View}
    writers::Dict{Buffer, Vector{Instruction}}
    constants::Vector{UInt8}
end

function Lowering(width::Int, needs::Dict{Node, Union{Node, Nothing}}, uses::Uses)
    return Lowering(width, needs, uses, Instruction[], Dict(), Dict(), Dict(), UInt8[])
end

writers_of(l::Lowering, buffer::Buffer)::Vector{Instruction} = get(
    () -> Instruction[],
    l.writers,
    buffer,
)

function temporary(l::Lowering, type::DataType, dims::Shape)::View
    if prod(float, dims; init = 1.0) > 2.0^44
        throw(HotLoopError(
            "An array of size $(Tuple(dims)) is too large for any machine's memory.",
        ))
    end
    # Until the arena is laid out, the offset only tells buffers apart.
    buffer = Buffer(prod(dims) * sizeof(type), ARENA_SLOT, length(l.writers), 0)
    l.writers[buffer] = Instruction[]
    return dense_view(Address(buffer, 0), type, dims)
end

temporary(l::Lowering, node::Node)::View = temporary(l, node.type, node.dims)

"Add an instruction that runs whenever `node` is needed."
function emit!(l::Lowering, instruction::Instruction, node::Union{Node, Nothing})::Instruction
    flag = node === nothing ? nothing : l.needs[node]
    flag === nothing || push!(instruction.guards, flag => true)
    for access in instruction.accesses
        access.writes || follow_writers!(l, instruction, buffer_of(access.view))
    end
    for access in instruction.accesses
        access.writes && push!(writers_of(l, buffer_of(access.view)), instruction)
    end
    push!(l.instructions, instruction)
    return instruction
end

emit_copy!(
    l::Lowering,
    target::View,
    source::View,
    node::Union{Node, Nothing},
)::Instruction = emit!(l, copy_instruction(target, source, l.width), node)

"A new dense buffer that holds `source`."
function copied!(l::Lowering, source::View, node::Node)::View
    target = temporary(l, source.type, source.dims)
    emit_copy!(l, target, source, node)
    return target
end

function constant_view(l::Lowering, type::DataType, dims::Shape, @nospecialize(values))::View
    append!(l.constants, zeros(UInt8, mod(-length(l.constants), 8)))
    buffer, bytes = Buffer(prod(dims) * sizeof(type), CONSTANT_SLOT, length(l.constants), 0),
        IOBuffer()
    write(bytes, values)
    append!(l.constants, take!(bytes))
    return dense_view(Address(buffer, 0), type, dims)
end

"Where a node's value is. Its group must have been lowered."
function view_of(l::Lowering, node::Node)::View
    haskey(l.views, node) && return l.views[node]
    op = node.op
    view = if op === :constant || op === :array
        constant_view(l, node.type, node.dims, node.value)
    elseif op === :iota
        builder, result = MapBuilder(length(node), l.width), temporary(l, node)
        count_up!(builder, memory_operand!(builder, result, true))
        emit!(l, Instruction(builder), node)
        result
    elseif op === :reshape
        regrouped(l, node)
    elseif op === :broadcast
        expanded(view_of(l, node.args[1]), node.dims)
    elseif op === :permute
        permuted(view_of(l, node.args[1]), node.attrs)
    elseif op === :slice
        window(view_of(l, node.args[1]), node.attrs, node.dims)
    else
        error("$node has not been lowered")
    end
    return l.views[node] = view
end

"A reshape. One that only moves axes of size 1 needs no dense source."
function regrouped(l::Lowering, node::Node)::View
    source = view_of(l, node.args[1])
    kept = findall(>(1), source.dims)
    source.dims[kept] == filter(>(1), node.dims) ||
        return reshaped(dense_view_of(l, node.args[1]), node.dims)
    strides = zero(node.dims)
    strides[findall(>(1), node.dims)] = source.strides[kept]
    return View(source.address, node.type, node.dims, strides)
end

function dense_view_of(l::Lowering, node::Node)::View
    view = view_of(l, node)
    return is_dense(view) ? view : get!(() -> copied!(l, view, node), l.copies, node)
end

function lower_map!(l::Lowering, group::Group)::Nothing
    builder = MapBuilder(length(group.nodes[1]), l.width)
    members, operands, last_use = Set(group.nodes), Dict{Node, Operand}(), Dict{Node, Node}()
    key(arg::Node) = unreshaped(arg) in members ? unreshaped(arg) : arg
    for node in group.nodes, arg in node.args
        last_use[key(arg)] = node
    end
    for node in group.nodes
        args, spent = Operand[], Operand[]
        for arg in node.args
            if length(arg) < length(node) || !haskey(operands, key(arg))
                counts = arg.op === :iota && length(arg) == length(node)
                operand = counts ?
                    count_up!(builder, register!(builder)) :
                    memory_operand!(builder, expanded(view_of(l, arg), node.dims), false)
                # What is broadcast depends on its user's shape, so it is not kept for the next.
                length(arg) < length(node) ? push!(spent, operand) : (operands[arg] = operand)
                push!(args, operand)
            else
                push!(args, operands[key(arg)])
            end
        end
        node in group.kept && (l.views[node] = temporary(l, node))
        result = node in group.kept ?
            memory_operand!(builder, l.views[node], true) :
            register!(builder)
        operands[node] = compute!(builder, routine_code(node), result, args)
        for arg in node.args
            source = key(arg)
            last_use[source] === node &&
                haskey(operands, source) &&
                push!(spent, pop!(operands, source))
        end
        foreach(operand -> release!(builder, operand), spent)
    end
    emit!(l, Instruction(builder), group.nodes[1])
    return nothing
end

function lower_product!(l::Lowering, node::Node)::View
    node.type in IR.FLOATS || throw(HotLoopError("Matrix products need floats, not $(node.type)."))
    a, b = view_of(l, node.args[1]), view_of(l, node.args[2])
    # A few rows that are strided along the sum are worth copying, so that dot products apply.
    rows = permuted(a, [2, 1])
    as_dots = dot_cost(permuted(reshaped(rows, rows.dims), [2, 1]), b, l.width) + 0.6length(a) + 30
    if size(a, 3) == 1 && as_dots < product_cost(a, b, l.width) && size(a, 1) < size(b, 2)
        a = permuted(copied!(l, rows, node), [2, 1])
    end
    flipped_a, flipped_b = permuted(b, [2, 1]), permuted(a, [2, 1])
    # A product with few rows fills its vectors better when transposed, at the price of a copy.
    saving = product_cost(a, b, l.width) - product_cost(flipped_a, flipped_b, l.width)
    if isempty(node.attrs) &&
            saving > (size(node, 1) == 1 ? 0.0 : 0.5 * size(node, 1) * size(node, 2))
        flipped = temporary(l, node.type, [size(node, 2), size(node, 1), size(node, 3)])
        plain = (nothing, nothing, false, is_rectified(node.args[1]))
        emit!(l, product_instruction(flipped, flipped_a, flipped_b, plain..., l.width), node)
        result = permuted(flipped, [2, 1])
        return is_dense(result) ? reshaped(result, node.dims) : copied!(l, result, node)
    end
    function extra(kind::Int)::Union{View, Nothing}
        i = findfirst(==(kind), node.attrs)
        i === nothing && return nothing
        view = view_of(l, node.args[2 + i])
        return is_contiguous(view, 1) ? view : dense_view_of(l, node.args[2 + i])
    end
    result = temporary(l, node)
    emit!(
        l,
        product_instruction(
            result,
            a,
            b,
            extra(ADDS),
            extra(GATES),
            RECTIFIES in node.attrs,
            is_rectified(node.args[2]),
            l.width,
        ),
        node,
    )
    return result
end

function lower_scatter!(l::Lowering, node::Node)::View
    table, ids, values = node.args[1:3]
    chained = table.op in (:scatter, :scatter_add) && l.uses[table] == 1
    result = chained ? view_of(l, table) : copied!(l, view_of(l, table), node)
    scales = node.op === :scatter ? nothing : view_of(l, node.args[4])
    emit!(
        l,
        scatter_instruction(
            result,
            dense_view_of(l, ids),
            dense_view_of(l, values),
            scales,
            l.width,
        ),
        node,
    )
    return result
end

"Both sides write one buffer, each under its own condition. `yes` is computed straight into it if it can be."
function lower_when!(l::Lowering, node::Node)::View
    flag, yes, no = node.args
    result, other = view_of(l, yes), view_of(l, no)
    writers = writers_of(l, buffer_of(result))
    if isempty(writers) ||
            !is_whole(result) ||
            any(writer -> !((flag => true) in writer.guards), writers)
        source, result = result, temporary(l, node)
        push!(emit_copy!(l, result, source, node).guards, flag => true)
    end
    push!(emit_copy!(l, result, other, node).guards, flag => false)
    return result
end

function lower_node!(l::Lowering, node::Node)::View
    op = node.op
    op === :matmul && return lower_product!(l, node)
    op in (:scatter, :scatter_add) && return lower_scatter!(l, node)
    op === :when && return lower_when!(l, node)
    result = temporary(l, node)
    if haskey(REDUCERS, op)
        emit!(
            l,
            reduce_instruction(
                op,
                result,
                View[dense_view_of(l, arg) for arg in node.args],
                l.width,
            ),
            node,
        )
    elseif op === :gather
        emit!(
            l,
            gather_instruction(
                result,
                view_of(l, node.args[1]),
                dense_view_of(l, node.args[2]),
                l.width,
            ),
            node,
        )
    elseif op === :first_position
        emit!(l, first_position_instruction(result, dense_view_of(l, node.args[1])), node)
    elseif op === :argsort || haskey(IR.SCANS, op)
        emit!(l, ordered_instruction(node, result, dense_view_of(l, node.args[1])), node)
    elseif op === :pad
        fill = emit_copy!(l, result, constant_view(l, node.type, Int[], zero(node.type)), node)
        x = view_of(l, node.args[1])
        push!(fill.followers, emit_copy!(l, window(result, node.attrs, x.dims), x, node))
    elseif op === :concatenate
        axis, attrs = node.attrs[1], repeat([0, 1], node.attrs[1])
        for part in node.args
            emit_copy!(l, window(result, attrs, part.dims), view_of(l, part), node)
            attrs[2axis - 1] += size(part, axis)
        end
    else
        throw(HotLoopError("The native engine has no kernel for `$op`."))
    end
    return result
end

function lower!(l::Lowering, group::Group)::Nothing
    node = group.nodes[1]
    is_elementwise(node) ? lower_map!(l, group) : (l.views[node] = lower_node!(l, node))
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
