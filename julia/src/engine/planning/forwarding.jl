# Rewrites that take a small part of a large result without making all of it.
#
# A step that scatters into a table and then reads it would need two versions of the table: a check
# that comes after the read must be able to leave the old one. So the read is *forwarded*: it takes
# its columns from the old table, and repeats the scatter on those alone. The table's own scatters
# then have no reader, and happen in place at the end of the step.

"The most scatters that one read is forwarded through. Each adds a dozen nodes."
const MOST_FORWARDED = 32

"About how many elements can be copied in the time that it takes to match one id, and to start."
const MATCH_COST, FORWARDING_COST = 16, 4096

is_scatter(node::Node)::Bool = node.op === :scatter || node.op === :scatter_add

"The scatters that made `table`, if it is quicker to forward `count` columns than to copy it."
function worth_forwarding(table::Node, rows::Int, count::Int)::Vector{Node}
    chain, cost, link = Node[], 0, unreshaped(table)
    while is_scatter(link)
        pieces = length(link.args[3]) ÷ gcd(rows, size(link, 1))
        cost += FORWARDING_COST + MATCH_COST * (count + pieces) + rows * count
        (cost > length(table) || length(chain) == MOST_FORWARDED) && return Node[]
        link = unreshaped(pushfirst!(chain, link)[1].args[1])
    end
    return chain
end

"`columns`, which a table has at the valid `ids`, once `scatter` has changed the table."
function after_scatter(columns::Node, ids::Node, scatter::Node)::Node
    (_, targets, values), graph, count = scatter.args, scatter.graph, length(ids)
    # The two may see the table in columns of different heights, so both are cut into equal pieces.
    height = gcd(size(columns, 1), size(scatter, 1))
    per_read, per_write = size(columns, 1) ÷ height, size(scatter, 1) ÷ height
    pieces = length(targets) * per_write
    # Every id out of range becomes the one past the end, which no read has.
    past = IR.constant(graph, Int64, size(scatter, 2))
    targets = IR.select(IR.apply(:less, targets, past), targets, past)
    targets = IR.select(IR.apply(:less, targets, 0), past, targets)
    starts = IR.apply(:multiply, IR.reshape_to(targets, [1, length(targets)]), per_write)
    written = IR.reshape_to(IR.apply(:add, starts, IR.iota(graph, [per_write])), [pieces])
    owners = per_read == 1 ? written : IR.apply(:quotient, written, per_read)
    # A piece goes to the first read of its column. With none, it lands out of range.
    firsts = IR.first_position(IR.concatenate(Node[ids, owners], 1))
    slots = IR.slice(firsts, 1, count, pieces)
    if per_read > 1
        moved = IR.apply(:multiply, IR.apply(:subtract, slots, owners), per_read)
        slots = IR.apply(:add, written, moved)
    end
    cut = IR.reshape_to(columns, [height, count * per_read])
    changed = IR.scatter(scatter.op, cut, slots, IR.reshape_to(values, [height, pieces]))
    return IR.gather(IR.reshape_to(changed, columns.dims), IR.slice(firsts, 1, 0, count))
end

"The columns `ids` of the matrix `table`, which the scatters of `chain` made."
function forwarded(table::Node, ids::Node, chain::Vector{Node})::Node
    first, last = (IR.constant(ids.graph, Int64, id) for id in (0, size(table, 2) - 1))
    ids = IR.select(IR.apply(:less, ids, first), first, ids)
    ids = IR.select(IR.apply(:less, last, ids), last, ids)
    columns = IR.gather(IR.reshape_to(chain[1].args[1], table.dims), ids)
    for scatter in chain
        columns = after_scatter(columns, ids, scatter)
    end
    return columns
end

function forwarded_gather(node::Node)::Node
    table, ids = node.args
    chain = worth_forwarding(table, size(table, 1), length(ids))
    return isempty(chain) ? node : forwarded(table, ids, chain)
end

"A slice is a gather along its last axis, and a slice of what that gives."
function forwarded_slice(node::Node)::Node
    x, axis = node.args[1], max(length(node.args[1].dims), 1)
    rows, count = length(x) ÷ size(x, axis), size(node, axis)
    chain = worth_forwarding(x, rows, count)
    isempty(chain) && return node
    starts = Int[IR.window_start(node, i) for i in 1:axis]
    steps = Int[IR.window_step(node, i) for i in 1:axis]
    ids = IR.apply(:multiply, IR.iota(node.graph, [count]), pop!(steps))
    ids = IR.apply(:add, ids, pop!(starts))
    columns = forwarded(IR.reshape_to(x, [rows, size(x, axis)]), ids, chain)
    part = IR.reshape_to(columns, Int[x.dims[1:(end - 1)]; count])
    return IR.slice(part, starts, steps, node.dims)
end

"Rewrite a few ranks of a sort, as in `randperm(n)[:k]`, as a selection."
function selected_ranks(node::Node)::Node
    sort, count = node.args[1], size(node, 1)
    is_run = all(axis -> IR.window_step(node, axis) == 1, eachindex(sort.dims))
    is_run && length(node) ÷ count == length(sort) ÷ size(sort, 1) || return node
    attrs = Int[sort.attrs[1], IR.window_start(node, 1), count]
    return IR.add(IR.draft(:partial_argsort, sort.args; attrs))
end

"Apply this file's rewrites to a gather or a slice."
function sparse_reads(node::Node, uses::Dict{Node, Int})::Node
    node.op === :gather && return forwarded_gather(node)
    node.op === :slice || return node
    return is_sole(node.args[1], :argsort, uses) ? selected_ranks(node) : forwarded_slice(node)
end
