# Lowering a fused group to a `Map`.

"For each elementwise node that only a concatenation reads, that concatenation."
function joined_parts(roots::Vector{Node}, needs::Needs, uses::Uses)::Dict{Node, Node}
    joins = Dict{Node, Node}()
    for node in IR.reachable(roots), part in node.args
        source = unreshaped(part)
        node.op === :concatenate && is_elementwise(source) && length(source) > 1 || continue
        # Each part looks for its place among all the others.
        length(node.args) <= 64 || continue
        uses[part] == uses[source] == 1 && needs[source] === needs[node] && (joins[source] = node)
    end
    return joins
end

"Where each part of a concatenation goes."
function part_windows(l::Lowering, node::Node)::Vector{View}
    result, axis = get!(() -> temporary(l, node), l.views, node), node.attrs[1]
    attrs = repeat([0, 1], axis)
    return map(node.args) do part
        place = window(result, attrs, part.dims)
        attrs[2axis - 1] += size(part, axis)
        return place
    end
end

"The place of a node that `l.joins` has."
function joined_view(l::Lowering, node::Node)::View
    whole = l.joins[node]
    return part_windows(l, whole)[findfirst(part -> unreshaped(part) === node, whole.args)]
end

"The dimensions at which `node` reads its arguments."
read_dims(node::Node)::Shape = is_elementwise(node) ? node.dims : node.args[1].dims

"The view through which `node` reads `arg`. A large transpose is quicker as a copy of its own."
function argument_view(l::Lowering, node::Node, arg::Node)::View
    view = view_of(l, arg)
    turned = as_transposition(Walk(reshaped(view, view.dims), view), view.type)
    is_copied = turned !== nothing && length(view) >= 256
    return expanded(is_copied ? dense_view_of(l, arg) : view, read_dims(node))
end

"""
The rows to give a map that has no reduction. In columns of that length, its broadcast and strided
`views` are each contiguous or uniform, so that a compiled loop can address them.
"""
function common_rows(views::Vector{View})::Int
    rows = 0
    for view in views
        is_dense(view) || is_uniform(view) || (rows = gcd(rows, Walk(view, view).dims[1]))
    end
    return something(findlast(n -> n >= 4 && rows % n == 0, 1:min(rows, MOST_ROWS)), 1)
end

"""
A group's nodes, ordered so that those which `codegen` can put in one loop stand together. Such a
loop ends where a reduction's result, or that of an operation which it can't take, is needed.
"""
function in_stages(nodes::Vector{Node}, count::Int)::Vector{Node}
    joins(x::Node) = !is_elementwise(x) || (length(x) == count && is_compiled(routine_code(x)))
    stage = Dict{Node, Int}(node => 0 for node in nodes)
    for node in Iterators.reverse(nodes), source in map(unreshaped, node.args)
        haskey(stage, source) || continue
        waits = joins(source) != joins(node) || !is_elementwise(source)
        stage[source] = max(stage[source], stage[node] + waits)
    end
    return sort(nodes; by = node -> -2stage[node] + joins(node), alg = MergeSort)
end

function map_builder(l::Lowering, group::Group)::MapBuilder
    (; count, rows), members = group.domain, Set(group.nodes)
    if rows == 1
        views = View[joined_view(l, node) for node in group.nodes if haskey(l.joins, node)]
        for node in group.nodes, arg in node.args
            is_counted = arg.op === :iota && length(arg) == count
            is_counted || unreshaped(arg) in members || push!(views, argument_view(l, node, arg))
        end
        rows = common_rows(views)
    end
    return MapBuilder(rows, count ÷ rows, l.width)
end

"Lower a fused group as one loop. Values that only the group uses stay in its registers."
function lower_map!(l::Lowering, group::Group)::Nothing
    b, nodes = map_builder(l, group), in_stages(group.nodes, group.domain.count)
    members, operands, last_use = Set(nodes), Dict{Node, Operand}(), Dict{Node, Node}()
    key(arg::Node) = unreshaped(arg) in members ? unreshaped(arg) : arg
    for node in nodes, arg in node.args
        last_use[key(arg)] = node
    end
    function read!(node::Node, arg::Node, spent::Vector{Operand})::Operand
        is_broadcast, known = length(arg) < prod(read_dims(node)), get(operands, key(arg), nothing)
        is_usable = known !== nothing && (is_elementwise(node) || !known.uniform)
        is_usable && !is_broadcast && return known
        operand = if key(arg) in members
            spread!(b, known, arg.type)
        elseif arg.op === :iota && !is_broadcast
            count_up!(b, register!(b, Int64, length(arg)), length(arg))
        else
            load!(b, argument_view(l, node, arg), is_elementwise(node))
        end
        # What is broadcast depends on its user's shape, so it is not kept for the next.
        is_broadcast ? push!(spent, operand) : (operands[arg] = operand)
        return operand
    end
    for node in nodes
        spent = Operand[]
        args = Operand[read!(node, arg, spent) for arg in node.args]
        if node in group.kept && !haskey(l.joins, node)
            l.views[node] = temporary(l, node)
            operands[node] = compute!(b, node, dense_operand!(b, l.views[node], true), args)
        else
            operands[node] = compute!(b, node, register!(b, node.type, length(node)), args)
        end
        if haskey(l.joins, node)
            store!(b, joined_view(l, node), operands[node])
            push!(spent, pop!(operands, node))
        end
        for source in map(key, node.args)
            is_done = last_use[source] === node && haskey(operands, source)
            is_done && push!(spent, pop!(operands, source))
        end
        foreach(operand -> release!(b, operand), spent)
    end
    emit!(l, Instruction(b), nodes[1])
    return nothing
end
