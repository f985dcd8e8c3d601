# Operations that depend on the order of each column's elements.

lower_scan(l::Lowering, node::Node)::View = computed!(l, node) do result
    return Engine.scan_instruction(result, dense_view_of(l, node.args[1]), node.op === :cumprod)
end

"""
A running reduction as a logarithmic number of shifts (Hillis and Steele 1986). StableHLO has none.
"""
function scan_by_doubling(node::Node, step::Symbol, neutral::Int)::Node
    x, n, shift = node.args[1], size(node, 1), 1
    while shift < n
        blank = constant(x.graph, x.type, neutral, Int[shift; x.dims[2:end]])
        x = apply(step, x, IR.concatenate(Node[blank, IR.slice(x, 1, 0, n - shift)], 1))
        shift *= 2
    end
    return x
end

for (op, step, neutral) in ((:cumsum, :add, 0), (:cumprod, :multiply, 1))
    define(
        op;
        arity = 1:1,
        types = IR.NUMBERS,
        shape = like_argument,
        build = node -> size(node.args[1], 1) == 1 ? node.args[1] : add(node),
        reference = (_, x) -> accumulate(IR.ELEMENTWISE[step].reference, x; dims = 1),
        decomposition = node -> scan_by_doubling(node, step, neutral),
        kernel = lower_scan,
        examples = [x -> add(draft(op, [x(7, 3)]))],
    )
end

# The positions, from 0, that sort each column: upwards, or downwards if the attribute is 1. Equal
# elements keep their order, and NaN is largest.

function argsort_shape(node::Node)::ArrayType
    @require node node.attrs[1] in (0, 1) "sorts up (0) or down (1), not $(node.attrs[1])"
    return Int64, like_argument(node)[2]
end

function build_argsort(node::Node)::Node
    x = node.args[1]
    return size(x, 1) == 1 ? constant(x.graph, Int64, 0, x.dims) : add(node)
end

function argsort_reference(node::Node, x::Array)::Array
    lt(a, b) = a < b || (isnan(b) && !isnan(a))
    columns = eachcol(reshape(x, size(x, 1), :))
    return stack(sortperm(column; lt, rev = node.attrs[1] == 1) .- 1 for column in columns)
end

function print_argsort(p::Printer, node::Node)::Tensor
    rank = length(node.dims)
    keys = ranked(p, node.args[1], rank)
    places = emit(p, "stablehlo.iota dim = $(rank - 1)", Int64, node.dims)
    sorted, key = fresh(p, Int64, node.dims), tensor_type(keys.type, Int[])
    a, b = node.attrs[1] == 1 ? ("%right", "%left") : ("%left", "%right")
    compared = ": ($key, $key) -> tensor<i1>"
    print(
        p.io,
        """
          $(sorted.name):2 = "stablehlo.sort"($(keys.name), $(places.name)) <{dimension = $(rank - 1) : i64, is_stable = true}> ({
          ^bb0(%left: $key, %right: $key, %i: tensor<i64>, %j: tensor<i64>):
            %less = stablehlo.compare LT, $a, $b $compared
            %number = stablehlo.compare EQ, $a, $a $compared
            %nan = stablehlo.compare NE, $b, $b $compared
            %last = stablehlo.and %number, %nan : tensor<i1>
            %before = stablehlo.or %less, %last : tensor<i1>
            stablehlo.return %before : tensor<i1>
          }) : ($(types_of([keys, places]))) -> ($(types_of([keys, places])))
        """,
    )
    return Tensor("$(sorted.name)#1", Int64, node.dims)
end

lower_argsort(l::Lowering, node::Node)::View = computed!(l, node) do result
    x = dense_view_of(l, node.args[1])
    return Engine.argsort_instruction(result, x, node.attrs[1] == 1, get(node.attrs, 2, 0))
end

define(
    :argsort;
    arity = 1:1,
    attributes = 1:1,
    types = IR.NUMBERS,
    shape = argsort_shape,
    build = build_argsort,
    reference = argsort_reference,
    stablehlo = print_argsort,
    kernel = lower_argsort,
    examples = [x -> add(draft(:argsort, [x(19, 3)]; attrs = [way])) for way in 0:1],
)

# `scatter_extreme` replaces each element of a vector by the largest (if the attribute is 1) or the
# smallest of itself and the values whose ids name it. NaN wins, and an id out of range is ignored.

function scatter_extreme_shape(node::Node)::ArrayType
    table, ids, values = node.args
    check_ids(node, ids)
    @require node node.attrs[1] in (0, 1) "keeps the least (0) or greatest (1), not $(node.attrs[1])"
    fits = length(table.dims) <= 1 && values.dims == ids.dims
    @require node fits "needs a vector, and a value for each id, not $table and $values"
    return common_type(node, Node[table, values]), table.dims
end

function scatter_extreme_reference(node::Node, table::Array, ids::Array, values::Array)::Array
    result, keep = copy(table), node.attrs[1] == 1 ? max : min
    for (id, value) in zip(ids, values)
        0 <= id < length(result) && (result[id + 1] = keep(result[id + 1], value))
    end
    return result
end

"Once the values are sorted, each id's first is its extreme."
function decompose_scatter_extreme(node::Node)::Node
    (table, ids, values), largest = node.args, node.attrs[1] == 1
    as_row(x::Node) = IR.reshape_to(x, [1, length(x)])
    picked(x::Node, at::Node) = IR.reshape_to(IR.gather(as_row(x), at), at.dims)
    # NaN must come first in either direction, so the keys are reversed and not the sort.
    keys = largest ? values : IR.is_float(node) ? apply(:negate, values) : apply(:xor, values, -1)
    order = IR.make(draft(:argsort, [keys]; attrs = [1]))
    ids = picked(ids, order)
    best, old = picked(picked(values, order), IR.first_position(ids)), picked(table, ids)
    beats = largest ? apply(:less, old, best) : apply(:less, best, old)
    best = IR.select(apply(:or, beats, apply(:unequal, best, best)), best, old)
    return IR.reshape_to(IR.scatter(:scatter, as_row(table), ids, as_row(best)), node.dims)
end

function lower_scatter_extreme(l::Lowering, node::Node)::View
    table, ids, values = node.args
    result = copied!(l, view_of(l, table), node)
    sources = dense_view_of(l, ids), dense_view_of(l, values)
    emit!(l, Engine.scatter_extreme_instruction(result, sources..., node.attrs[1] == 1), node)
    return result
end

define(
    :scatter_extreme;
    arity = 3:3,
    attributes = 1:1,
    types = IR.NUMBERS,
    shape = scatter_extreme_shape,
    reference = scatter_extreme_reference,
    decomposition = decompose_scatter_extreme,
    kernel = lower_scatter_extreme,
    examples = [
        x -> add(draft(:scatter_extreme, [x(4), x(Int64, 9), x(9)]; attrs = [way])) for way in 0:1
    ],
)

# Some rows of an `argsort`, found by selection. The attributes are the direction, the first rank
# (from 0), and the number of ranks.

function partial_argsort_shape(node::Node)::ArrayType
    (_, first, count), (type, dims) = node.attrs, argsort_shape(node)
    rows = size(node.args[1], 1)
    fits = 1 <= count <= rows && 0 <= first <= rows - count
    @require node fits "can't take $count ranks from rank $first of $rows"
    return type, Int[count; dims[2:end]]
end

function partial_argsort_reference(node::Node, x::Array)::Array
    return argsort_reference(node, x)[node.attrs[2] .+ (1:node.attrs[3]), :]
end

function decompose_partial_argsort(node::Node)::Node
    way, first, count = node.attrs
    return IR.slice(IR.make(draft(:argsort, node.args; attrs = [way])), 1, first, count)
end

define(
    :partial_argsort;
    arity = 1:1,
    attributes = 3:3,
    types = IR.NUMBERS,
    shape = partial_argsort_shape,
    reference = partial_argsort_reference,
    decomposition = decompose_partial_argsort,
    kernel = lower_argsort,
    examples = [
        x -> add(draft(:partial_argsort, [x(99, 3)]; attrs))
        for attrs in ([1, 0, 3], [0, 49, 2])
    ],
)
