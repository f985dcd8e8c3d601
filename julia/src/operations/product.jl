# The batched matrix product, `(m, k, batch) × (k, n, batch) → (m, n, batch)`.

function matmul_shape(node::Node)::ArrayType
    a, b = node.args
    rank = max(length(a.dims), length(b.dims))
    if size(a, 2) != size(b, 1) || size(a, 3) != size(b, 3) || rank > 3
        throw(DimensionMismatch("cannot multiply sizes $(Tuple(a.dims)) and $(Tuple(b.dims))"))
    end
    return common_type(node), [size(a, 1), size(b, 2), size(a, 3)]
end

function matmul_reference(node::Node, a::Array, b::Array)::Array
    left, right = with_rank(a, 3), with_rank(b, 3)
    return stack(left[:, :, i] * right[:, :, i] for i in 1:size(node, 3))
end

function print_matmul(p::Printer, node::Node)::Tensor
    rank = size(node, 3) == 1 ? 2 : 3
    args = Tensor[ranked(p, node.args[2], rank), ranked(p, node.args[1], rank)]
    axes = rank == 2 ?
        "contracting_dims = [1] x [0]" :
        "batching_dims = [0] x [0], contracting_dims = [2] x [1]"
    precision = IR.PRECISION_ATTRIBUTES[p.options.precision]
    text = "stablehlo.dot_general $(names_of(args)), $axes$precision"
    return emit(p, text, args, node.type, at_rank(node.dims, rank))
end

transposed(x::View)::View = Engine.permuted(x, [2, 1])

"""
A factor's view. Slices that merge two axes, such as attention's heads and batch, keep both, which
saves a copy.
"""
function factor_view(l::Lowering, x::Node)::View
    x.op === :reshape && size(x, 3) > 1 && !haskey(l.views, x) || return view_of(l, x)
    source = view_of(l, x.args[1])
    Engine.restrided(source, x.dims) === nothing || return view_of(l, x)
    outer = source.dims[findlast(>(1), source.dims)]
    size(x, 3) % outer == 0 || return view_of(l, x)
    blocks = Engine.restrided(source, [size(x, 1), size(x, 2), size(x, 3) ÷ outer, outer])
    return blocks === nothing ? view_of(l, x) : blocks
end

function factor_view_of(l::Lowering, x::Node)::View
    is_transpose = x.op === :permute && x.attrs == [2, 1]
    return is_transpose ? transposed(factor_view(l, x.args[1])) : factor_view(l, x)
end

"""
The factors' views. A few rows that are strided along the sum are copied, so that dot products
apply.
"""
function factor_views(l::Lowering, node::Node)::Tuple{View, View}
    node.type in IR.FLOATS || throw(HotLoopError("Matrix products need floats, not $(node.type)."))
    a, b = factor_view_of(l, node.args[1]), factor_view_of(l, node.args[2])
    rows = transposed(a)
    by_rows = transposed(Engine.reshaped(rows, rows.dims))
    as_dots = Engine.dot_cost(by_rows, b, l.width) + 0.6length(a) + 30
    is_thin = size(node, 3) == 1 && size(a, 1) < size(b, 2)
    pays = is_thin && as_dots < Engine.product_cost(a, b, l.width)
    return pays ? transposed(copied!(l, rows, node)) : a, b
end

function plain_product(l::Lowering, result::View, a::View, b::View, right::Node)::Engine.Instruction
    sparse = Engine.is_rectified(right)
    return Engine.product_instruction(result, a, b, nothing, nothing, false, sparse, l.width)
end

function lower_matmul(l::Lowering, node::Node)::View
    (a, b), (m, n, batch) = factor_views(l, node), at_rank(node.dims, 3)
    # A product with few rows fills its vectors better when transposed, at the price of a copy.
    cost(left::View, right::View) = Engine.product_cost(left, right, l.width)
    saving = cost(a, b) - cost(transposed(b), transposed(a))
    if saving <= (m == 1 ? 0.0 : 0.5 * m * n)
        return computed!(result -> plain_product(l, result, a, b, node.args[2]), l, node)
    end
    flipped = temporary(l, node.type, [n, m, batch])
    emit!(l, plain_product(l, flipped, transposed(b), transposed(a), node.args[1]), node)
    result = transposed(flipped)
    return Engine.is_dense(result) ? Engine.reshaped(result, node.dims) : copied!(l, result, node)
end

define(
    :matmul;
    arity = 2:2,
    shape = matmul_shape,
    reference = matmul_reference,
    stablehlo = print_matmul,
    kernel = lower_matmul,
    costly = true,
    # The engine multiplies only floats.
    examples = [
        x -> IR.matmul(x(Float32, 5, 3), x(Float32, 3, 4)),
        x -> IR.matmul(x(Float64, 2, 3, 4), x(Float64, 3, 19, 4)),
    ],
)
