# Operations that depend on the order of each column's elements.

"Each running reduction, with the operation and the reduction that it repeats."
const SCANS = Dict{Symbol, Tuple{Symbol, Symbol}}(
    :cumsum => (:add, :sum),
    :cumprod => (:multiply, :prod),
)

"Apply one of `SCANS` down each column."
function scan(op::Symbol, x::Node)::Node
    x.type in NUMBERS || throw(HotLoopError("`$op` is not defined for $(x.type)."))
    return size(x, 1) == 1 ? x : intern(x.graph, op, Node[x], x.type, x.dims)
end

"The positions, from 0, that sort each column. Equal elements keep their order, and NaN is largest."
function argsort(x::Node, descending::Bool)::Node
    x.type in NUMBERS || throw(HotLoopError("`argsort` is not defined for $(x.type)."))
    size(x, 1) == 1 && return constant(x.graph, Int64, 0, x.dims)
    return intern(x.graph, :argsort, Node[x], Int64, x.dims, Int[descending])
end

"A scan as a logarithmic number of shifts (Hillis and Steele 1986), since StableHLO has none."
function scan_by_doubling(node::Node)::Node
    x, n, shift = node.args[1], size(node, 1), 1
    op, reduction = SCANS[node.op]
    while shift < n
        blank = constant(x.graph, x.type, neutral(reduction, x.type), Int[shift; x.dims[2:end]])
        x = apply(op, x, concatenate(Node[blank, slice(x, 1, 0, n - shift)], 1))
        shift *= 2
    end
    return x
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
