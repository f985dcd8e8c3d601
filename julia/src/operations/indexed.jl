# Reading and writing a matrix's columns by a vector of ids. The ids are data, so no rule can check
# their values. Instead the kernels keep every id within its table.

function check_ids(node::Node, ids::Node)::Nothing
    is_vector = ids.type === Int64 && length(ids.dims) <= 1
    @require node is_vector "needs a vector of Int64 ids, not $ids"
    return nothing
end

"The shape of the columns of a table that some ids name. They are the node's first two arguments."
function columns_shape(node::Node)::ArrayType
    table, ids = node.args
    @require node length(table.dims) <= 2 "needs a matrix as its table, not $table"
    check_ids(node, ids)
    return table.type, IR.trimmed([size(table, 1), length(ids)])
end

function print_table_and_ids(p::Printer, node::Node)::Vector{Tensor}
    table, ids = node.args
    return Tensor[ranked(p, table, 2), reshaped(p, p.values[ids], [1, length(ids)])]
end

# `gather` reads columns. An id out of range reads the nearest one.

function gather_reference(::Node, table::Array, ids::Array)::Array
    return with_rank(table, 2)[:, clamp.(vec(ids), 0, size(table, 2) - 1) .+ 1]
end

function print_gather(p::Printer, node::Node)::Tensor
    args = print_table_and_ids(p, node)
    text = "\"stablehlo.gather\"($(names_of(args))) <{dimension_numbers = " *
        "#stablehlo.gather<$(IR.GATHER_AXES)>, slice_sizes = array<i64: 1, $(size(node, 1))>}>"
    result = emit(p, text, args, node.type, at_rank(node.dims, 2))
    node.args[1] in p.scattered || return result
    # For a GPU, XLA would fuse this read into another table's scatter, and then copy this table on
    # every step to keep what it read.
    return emit(p, "stablehlo.optimization_barrier $(result.name)", result.type, result.dims)
end

lower_gather(l::Lowering, node::Node)::View = computed!(l, node) do result
    table, ids = node.args
    # When most of a transposed table is read, it is quicker to transpose all of it first.
    is_copied = !Engine.is_contiguous(view_of(l, table), 1) && 2length(node) >= length(table)
    source = is_copied ? dense_view_of(l, table) : view_of(l, table)
    return Engine.gather_instruction(result, source, dense_view_of(l, ids), l.width)
end

define(
    :gather;
    arity = 2:2,
    shape = columns_shape,
    reference = gather_reference,
    stablehlo = print_gather,
    kernel = lower_gather,
    examples = [
        x -> IR.gather(x(5, 3), x(Int64, 9)),
        x -> IR.gather(IR.transposed(x(4, 2)), x(Int64)),
    ],
)

# `scatter` replaces columns and `scatter_add` adds to them. An id out of range changes nothing.

function scatter_shape(node::Node)::ArrayType
    table, _, columns = node.args
    expected = columns_shape(node)[2]
    @require node columns.dims == expected "needs columns of size $(Tuple(expected)), not $columns"
    return common_type(node, Node[table, columns]), table.dims
end

function scatter_reference(node::Node, table::Array, ids::Array, columns::Array)::Array
    result = copy(with_rank(table, 2))
    for (id, column) in zip(ids, eachcol(with_rank(columns, 2)))
        0 <= id < size(result, 2) || continue
        result[:, id + 1] = node.op === :scatter ? column : result[:, id + 1] + column
    end
    return result
end

function is_zeros(table::Node)::Bool
    return IR.is_constant(table, 0) && !signbit(IR.unbroadcast(table).value)::Bool
end

"""
A table of zeros for the scatter at `ids` alone, as `id & ~id` for the first of them. Of a constant,
XLA would fill one table and then copy it for each scatter.
"""
function own_zeros(p::Printer, table::Node, ids::Tensor)::Tensor
    id = emit(p, "stablehlo.slice $(ids.name) [0:1, 0:1]", [ids], ids.type, [1, 1])
    inverse = emit(p, "stablehlo.not $(id.name)", id.type, id.dims)
    none = emit(p, "stablehlo.and $(id.name), $(inverse.name)", id.type, id.dims)
    filler = emit(p, "stablehlo.convert $(none.name)", [none], table.type, id.dims)
    text = "stablehlo.broadcast_in_dim $(filler.name), dims = [0, 1]"
    return emit(p, text, [filler], table.type, at_rank(table.dims, 2))
end

function print_scatter(p::Printer, node::Node)::Tensor
    args, type = print_table_and_ids(p, node), tensor_type(node.type, Int[])
    if p.options.for_xla && is_zeros(node.args[1])
        args[1] = own_zeros(p, node.args[1], args[2])
    end
    push!(args, ranked(p, node.args[3], 2))
    combine = node.op === :scatter ?
        "stablehlo.return %new" :
        "%sum = stablehlo.add %old, %new : $type\n    stablehlo.return %sum"
    text = "\"stablehlo.scatter\"($(names_of(args))) <{scatter_dimension_numbers = " *
        "#stablehlo.scatter<$(IR.SCATTER_AXES)>}> ({\n  ^bb0(%old: $type, %new: $type):\n" *
        "    $combine : $type\n  })"
    return emit(p, text, args, node.type, at_rank(node.dims, 2))
end

"""
A chain of scatters works on one copy of the table. A fourth argument scales the columns, to be
added.
"""
function lower_scatter(l::Lowering, node::Node)::View
    table, ids, columns = node.args
    last = IR.unreshaped(table)
    chained = last.op in (:scatter, :scaled_scatter_add) && l.uses[table] == l.uses[last] == 1
    chained &= l.needs[table] === l.needs[node]
    result = chained ? view_of(l, table) : copied!(l, view_of(l, table), node)
    scales = length(node.args) == 4 ? view_of(l, node.args[4]) : nothing
    sources = dense_view_of(l, ids), dense_view_of(l, columns)
    emit!(l, Engine.scatter_instruction(result, sources..., scales, l.width), node)
    return result
end

define(:scatter;
    arity = 3:3,
    shape = scatter_shape,
    reference = scatter_reference,
    stablehlo = print_scatter,
    kernel = lower_scatter,
    # XLA writes repeated ids in any order, so these are distinct.
    examples = [x -> IR.scatter(:scatter, x(5, 4), constant(x().graph, [3, -1, 0, 4]), x(5, 4))],
)

# The engine's pattern `scatter_scales` makes each of these a `scaled_scatter_add`.
define(
    :scatter_add;
    arity = 3:3,
    types = IR.NUMBERS,
    shape = scatter_shape,
    reference = scatter_reference,
    stablehlo = print_scatter,
    examples = [x -> IR.scatter(:scatter_add, x(5, 3), x(Int64, 9), x(5, 9))],
)

# For each of a vector of ids, the first position that holds the same one.

function first_position_shape(node::Node)::ArrayType
    check_ids(node, node.args[1])
    return array_type(node.args[1])
end

"Up to this many ids, comparing every two is quicker than sorting them."
const MOST_IDS_COMPARED = 256

function first_position_by_comparing(node::Node)::Node
    ids, n = node.args[1], length(node)
    same = apply(:equal, ids, IR.reshape_to(ids, [1, n]))
    places = IR.select(same, IR.iota(node.graph, [1, n]), constant(node.graph, Int64, n))
    return IR.reduce_along(:minimum, places, [2])
end

"A stable sort brings equal ids together, and each takes the position at the head of its run."
function print_first_position(p::Printer, node::Node)::Tensor
    n, result = length(node), fresh(p, Int64, [length(node)])
    ids, v = reshaped(p, p.values[node.args[1]], [n]), result.name
    row, column, one = tensor_type(result), tensor_type(Int64, [1, n]), tensor_type(Int64, Int[])
    shorter, axes = tensor_type(Int64, [n - 1]), "index_vector_dim = 1"
    print(
        p.io,
        """
          $(v)_iota = stablehlo.iota dim = 0 : $row
          $(v)_sorted:2 = "stablehlo.sort"($(ids.name), $(v)_iota) <{dimension = 0 : i64, is_stable = true}> ({
          ^bb0(%a: $one, %b: $one, %i: $one, %j: $one):
            %less = stablehlo.compare LT, %a, %b : ($one, $one) -> tensor<i1>
            stablehlo.return %less : tensor<i1>
          }) : ($row, $row) -> ($row, $row)
          $(v)_zero = stablehlo.constant dense<0> : $one
          $(v)_zeros = stablehlo.constant dense<0> : $row
          $(v)_cut = stablehlo.slice $(v)_sorted#0 [0:$(n - 1)] : ($row) -> $shorter
          $(v)_before = stablehlo.pad $(v)_cut, $(v)_zero, low = [1], high = [0], interior = [0] : ($shorter, $one) -> $row
          $(v)_new = stablehlo.compare NE, $(v)_sorted#0, $(v)_before : ($row, $row) -> tensor<$(n)xi1>
          $(v)_starts = stablehlo.select $(v)_new, $(v)_iota, $(v)_zeros : tensor<$(n)xi1>, $row
          $(v)_heads = "stablehlo.reduce_window"($(v)_starts, $(v)_zero) <{window_dimensions = array<i64: $n>, padding = dense<[[$(n - 1), 0]]> : tensor<1x2xi64>}> ({
          ^bb0(%a: $one, %b: $one):
            %later = stablehlo.maximum %a, %b : $one
            stablehlo.return %later : $one
          }) : ($row, $one) -> $row
          $(v)_from = stablehlo.reshape $(v)_heads : ($row) -> $column
          $(v)_firsts = "stablehlo.gather"($(v)_sorted#1, $(v)_from) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], $axes>, slice_sizes = array<i64: 1>}> : ($row, $column) -> $row
          $(v)_to = stablehlo.reshape $(v)_sorted#1 : ($row) -> $column
          $v = "stablehlo.scatter"($(v)_zeros, $(v)_to, $(v)_firsts) <{scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], $axes>, unique_indices = true}> ({
          ^bb0(%old: $one, %new: $one):
            stablehlo.return %new : $one
          }) : ($row, $column, $row) -> $row
        """,
    )
    return result
end

lower_first_position(l::Lowering, node::Node)::View = computed!(l, node) do result
    return Engine.first_position_instruction(result, dense_view_of(l, node.args[1]))
end

define(
    :first_position;
    arity = 1:1,
    types = [Int64],
    shape = first_position_shape,
    reference = (_, ids) -> Int[findfirst(==(id), vec(ids)) - 1 for id in ids],
    decomposition = first_position_by_comparing,
    stablehlo = print_first_position,
    prints = node -> length(node) > MOST_IDS_COMPARED,
    kernel = lower_first_position,
    examples = [x -> IR.first_position(x(n)) for n in (19, MOST_IDS_COMPARED + 1)],
)
