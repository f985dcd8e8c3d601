# Sharing a step between cores by its batch. Most of a step treats its examples apart, so each core
# can keep its own in its cache. But a weight's gradient sums over all of them. These rules make
# such a sum one for each slice of the batch, and a small sum of those.
#
# The slices depend on shapes alone, so the bits are the same on any number of threads.

"The fewest terms in a slice. With fewer, storing its result would cost more than a few percent."
const SLICE_TERMS = 128

"""
Into how many slices to cut a sum of `terms`, which reads `read` elements and gives `results`. The
partial results must stay small beside what is read.
"""
function slice_count(terms::Int, read::Int, results::Int)::Int
    fits(n::Int) = terms % n == 0 && terms ÷ n >= SLICE_TERMS && 2n * results <= read
    return fits(8) && terms >= 16SLICE_TERMS ?
        8 :
        fits(4) && terms >= 8SLICE_TERMS ? 4 : fits(2) ? 2 : 1
end

function sliced_product(node::Node)::Node
    a, b = node.args
    m, k, n = size(a, 1), size(a, 2), size(b, 2)
    slices = size(node, 3) == 1 ? slice_count(k, k * (m + n), m * n) : 1
    # Only where both factors have a column for each example does a slice lie in one place.
    slices > 1 && b.op === :permute && a.op !== :permute || return node
    right = IR.transposed(IR.reshape_to(IR.transposed(b), [n, k ÷ slices, slices]))
    return IR.reduce_along(:sum, IR.matmul(IR.reshape_to(a, [m, k ÷ slices, slices]), right), [3])
end

function sliced_reduction(node::Node)::Node
    x, inner = node.args[1], length(node)
    terms = length(x) ÷ inner
    slices = last(node.attrs) == length(x.dims) ? slice_count(terms, length(x), inner) : 1
    slices > 1 && length(x) >= 8192 || return node
    dims = [inner, terms ÷ slices, slices]
    parts = fused(node.op, Node[IR.reshape_to(arg, dims) for arg in node.args], [2])
    return IR.reshape_to(IR.reduce_along(:sum, parts, [3]), node.dims)
end

"Cut sums over a batch into slices. Those that are added share their sum over the slices."
function batch_slices(node::Node, uses::Uses)::Node
    IR.is_float(node) || return node
    node.op === :matmul && return sliced_product(node)
    node.op in (:sum, :dot) && return sliced_reduction(node)
    is_sliced(x::Node) = is_sole(x, :sum, uses) && x.attrs == [3] && x.dims == node.dims
    node.op === :add && all(is_sliced, node.args) || return node
    a, b = node.args[1].args[1], node.args[2].args[1]
    return a.dims == b.dims ? IR.reduce_along(:sum, IR.apply(:add, a, b), [3]) : node
end
