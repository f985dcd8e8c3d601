# Batching: one operation that does the work of many on different arguments, as JAX's `vmap` does.
#
# A *batch* of `n` values is a matrix with one column for each value's elements. Rules reshape it to
# the values' own axes, followed by the batch's. Reshapes that undo each other leave nothing.

"An argument of an operation being batched: a batch, or one value that all instances share."
struct Operand
    node::Node
    "The shape of one value."
    dims::Shape
    is_batch::Bool
end

"A batch with `rank` axes for each value, and then its own. A shared value is left as it is."
function with_batch_axis(x::Operand, rank::Int)::Node
    return x.is_batch ? reshape_to(x.node, Int[at_rank(x.dims, rank); size(x.node, 2)]) : x.node
end

"Like `with_batch_axis`, but a shared value is repeated `count` times."
function repeated(x::Operand, rank::Int, count::Int)::Node
    return broadcast_to(with_batch_axis(x, rank), Int[at_rank(x.dims, rank); count])
end

"How many axes an operation involves, counting those of `axes` that its arrays lack."
function working_rank(node::Node, axes::Vector{Int} = Int[])::Int
    return maximum(Int[length(node.dims); Int[length(x.dims) for x in node.args]; axes])
end

"For an operation that treats every slice along further axes alike."
function along_own_axes(node::Node, args::Vector{Operand}, rank::Int)::Node
    return rebuild(node.graph, node, Node[with_batch_axis(x, rank) for x in args])
end

"""
Whether an operation's values are too short to fill a SIMD vector. It then works on transposed
batches, whose first axis runs along the instances. Transposes that undo each other leave nothing.
"""
is_narrow(node::Node)::Bool = 1 < maximum(length, Node[node; node.args]) < 8

instances_first(x::Operand)::Node = x.is_batch ?
    reshape_to(transposed(x.node), Int[size(x.node, 2); x.dims]) :
    reshape_to(x.node, Int[1; x.dims])

"The batch whose transpose has the elements of `x`."
instances_last(x::Node, count::Int)::Node = transposed(reshape_to(x, [count, length(x) ÷ count]))

"An elementwise operation or a reduction that `is_narrow`."
function batch_narrow(node::Node, args::Vector{Operand}, count::Int)::Node
    values = Node[instances_first(x) for x in args]
    all = haskey(REDUCTIONS, node.op) ?
        reduce_along(node.op, values[1], node.attrs .+ 1) :
        rebuild(node.graph, node, values)
    return instances_last(broadcast_to(all, Int[count; node.dims]), count)
end

function batch_window(node::Node, (x,)::Vector{Operand}, count::Int)::Node
    rank = working_rank(node, [length(node.attrs) ÷ 2])
    window = node.op === :slice ? slice : pad
    dims = Int[at_rank(node.dims, rank); count]
    return window(with_batch_axis(x, rank), node.attrs[1:2:end], node.attrs[2:2:end], dims)
end

"A factor that all instances share takes part in one large product."
function batch_matmul(node::Node, (a, b)::Vector{Operand}, count::Int)::Node
    m, k, n, slices = size(node, 1), extent(a.dims, 2), size(node, 2), size(node, 3)
    if slices == 1 && !a.is_batch
        return matmul(a.node, reshape_to(b.node, [k, n * count]))
    elseif slices == 1 && !b.is_batch
        rows = reshape_to(transposed(with_batch_axis(a, 2)), [k, m * count])
        return transposed(reshape_to(matmul(transposed(b.node), rows), [n, m, count]))
    end
    left = reshape_to(repeated(a, 3, count), [m, k, slices * count])
    return matmul(left, reshape_to(repeated(b, 3, count), [k, n, slices * count]))
end

"The first of constant `ids` and the step between them, if they are evenly spaced within `count`."
function progression(ids::Node, count::Int)::Union{Tuple{Int, Int}, Nothing}
    source = unreshaped(ids)
    source.op === :array && source.type === Int64 || return nothing
    values = vec(source.value)::Vector{Int}
    step = values[2] - values[1]
    is_even = step != 0 && all(i -> values[i] - values[i - 1] == step, 3:length(values))
    return is_even && 0 <= values[1] < count && 0 <= values[end] < count ?
        (values[1], step) :
        nothing
end

function batch_gather(node::Node, (table, ids)::Vector{Operand}, count::Int)::Node
    rows, columns = extent(table.dims, 1), extent(table.dims, 2)
    all_ids = repeated(ids, 1, count)
    if table.is_batch
        # The tables lie side by side, so each id must be kept within its own.
        low, high = constant(node.graph, Int64, 0), constant(node.graph, Int64, columns - 1)
        all_ids = select(apply(:less, all_ids, low), low, all_ids)
        all_ids = select(apply(:less, high, all_ids), high, all_ids)
        all_ids = apply(:add, all_ids, apply(:multiply, iota(node.graph, [1, count]), columns))
        side_by_side = reshape_to(table.node, [rows, columns * count])
        return gather(side_by_side, reshape_to(all_ids, [length(all_ids)]))
    end
    spacing = progression(all_ids, columns)
    spacing === nothing || return slice(table.node, 2, spacing[1], length(all_ids), spacing[2])
    if rows == 1 && 1 < length(node) < 8
        by_instance = reshape_to(instances_first(ids), [length(all_ids)])
        return instances_last(gather(table.node, by_instance), count)
    end
    return gather(table.node, reshape_to(all_ids, [length(all_ids)]))
end

"Any operation can be batched by a loop over the instances."
function batch_by_loop(node::Node, args::Vector{Operand}, count::Int)::Node
    batches = findall(x -> x.is_batch, args)
    _, stacked = counted_loop(count, Node[], Node[x.node for x in args[batches]]) do _, columns
        values = Node[x.node for x in args]
        for (i, column) in zip(batches, columns)
            values[i] = reshape_to(column, args[i].dims)
        end
        one = rebuild(node.graph, node, values)
        return Node[], is_tuple(one) ? results_of(one) : Node[one]
    end
    return is_tuple(node) ? tuple_of(stacked) : stacked[1]
end

"The elements of `count` instances of `node`, one instance after another, in any shape."
function batch_operation(node::Node, args::Vector{Operand}, count::Int)::Node
    op, x = node.op, args[1]
    is_elementwise = op === :stop || op === :select || op === :convert || haskey(ELEMENTWISE, op)
    if op === :reshape
        return x.node
    elseif op === :result
        return result(x.node, node.attrs[1])
    elseif op === :when
        return select(Node[with_batch_axis(y, length(node.dims)) for y in args]...)
    elseif (is_elementwise || haskey(REDUCTIONS, op)) && is_narrow(node)
        return batch_narrow(node, args, count)
    elseif is_elementwise
        return along_own_axes(node, args, length(node.dims))
    elseif op in (:cumsum, :cumprod, :argsort)
        return along_own_axes(node, args, working_rank(node, [1]))
    elseif op in (:permute, :softmax, :log_softmax) || haskey(REDUCTIONS, op)
        return along_own_axes(node, args, working_rank(node, node.attrs))
    elseif op === :broadcast
        return broadcast_to(with_batch_axis(x, length(node.dims)), Int[node.dims; count])
    elseif op === :slice || op === :pad
        return batch_window(node, args, count)
    elseif op === :concatenate
        rank = working_rank(node, node.attrs)
        return concatenate(Node[repeated(y, rank, count) for y in args], node.attrs[1])
    elseif op === :matmul
        return batch_matmul(node, args, count)
    elseif op === :gather
        return batch_gather(node, args, count)
    elseif op === :convolution && !args[2].is_batch
        images = Int[at_rank(x.dims, 5); extent(x.dims, 6) * count]
        return convolution(reshape_to(x.node, images), args[2].node, node.attrs)
    end
    return batch_by_loop(node, args, count)
end

"""
    batched(value, batches, count) -> batch

The batch of `count` instances of `value`. `batches` pairs each input that differs between the
instances with the batch of its values.
"""
function batched(value::Node, batches::Vector{Pair{Node, Node}}, count::Int)::Node
    found = Dict{Node, Node}(batches)
    operand(x::Node) = Operand(get(found, x, x), x.dims, haskey(found, x))
    for node in dependents(Node[value], Node[x for (x, _) in batches])
        haskey(found, node) && continue
        all = batch_operation(node, Operand[operand(x) for x in node.args], count)
        if is_tuple(node)
            found[node] = all
        elseif length(all) == length(node) * count
            found[node] = reshape_to(all, [length(node), count])
        else
            found[node] = repeated_columns(all, count) # It simplified to a shared argument.
        end
    end
    return get(() -> repeated_columns(value, count), found, value)
end

"A batch of `count` values that all equal `x`."
function repeated_columns(x::Node, count::Int)::Node
    return broadcast_to(reshape_to(x, [length(x)]), [length(x), count])
end
