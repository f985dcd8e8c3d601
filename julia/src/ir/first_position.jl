# `first_position` as StableHLO, which has no hash table.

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
