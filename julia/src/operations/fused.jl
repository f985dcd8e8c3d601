# The composites that the engine has kernels for, and that `engine/planning/patterns.jl` finds in a
# graph. Each one's decomposition is the pattern that it replaces, and so also its reference.

times(a::Node, b::Node)::Node = apply(:multiply, a, b)

"`x` where `test` is positive, and zero elsewhere. It is ReLU's gradient."
function gate(test::Node, x::Node)::Node
    return IR.select(apply(:less_equal, test, 0), constant(x.graph, x.type, 0), x)
end

"`x - size * m / (sqrt(v) + ϵ)`, the step of Adam and its like."
function descend(x::Node, size::Node, m::Node, v::Node, ϵ::Node)::Node
    return apply(:subtract, x, apply(:divide, times(size, m), apply(:add, apply(:sqrt, v), ϵ)))
end

"The decomposition of each of `Engine.FUSED_FORMS`."
const FUSED_ELEMENTWISE = Dict{Symbol, Function}(
    :relu => x -> gate(x, x),
    :gate => gate,
    :blend => (a, x, b, y) -> apply(:add, times(a, x), times(b, y)),
    :blend_square => (a, x, b, y) -> apply(:add, times(a, x), times(b, times(y, y))),
    :descend => descend,
)

for (op, (_, arity)) in Engine.FUSED_FORMS
    parts = FUSED_ELEMENTWISE[op]
    define(
        op;
        arity = arity:arity,
        types = IR.FLOATS,
        shape = broadcast_shape,
        decomposition = node -> parts(node.args...),
        elementwise = true,
        examples = [x -> add(draft(op, Node[isodd(i) ? x(5, 3) : x() for i in 1:arity]))],
    )
end

# The sum of two arrays' products along one run of neighbouring axes.

function dot_shape(node::Node)::ArrayType
    a, b = node.args
    @require node a.dims == b.dims "needs two arrays of one size, not $a and $b"
    is_run = !isempty(node.attrs) && node.attrs == IR.first_run(a, node.attrs)
    @require node is_run "needs neighbouring axes of $a, not $(node.attrs)"
    return reduction_shape(node)
end

define(
    :dot;
    arity = 2:2,
    attributes = 1:IR.MAX_RANK,
    types = IR.NUMBERS,
    shape = dot_shape,
    decomposition = node -> IR.reduce_along(:sum, times(node.args...), node.attrs),
    kernel = lower_reduction,
    examples = [x -> add(draft(:dot, [x(19, 3), x(19, 3)]; attrs = [axis])) for axis in 1:2],
)

# A `scatter_add` whose fourth argument scales each column as it is added.

function scaled_scatter_shape(node::Node)::ArrayType
    table, ids, _, scales = node.args
    fits = IR.broadcasts_to(scales.dims, [1, length(ids)])
    @require node fits "needs a scale for each id, not $scales"
    common_type(node, Node[table, scales])
    return scatter_shape(node)
end

function decompose_scaled_scatter(node::Node)::Node
    table, ids, columns, scales = node.args
    return IR.scatter(:scatter_add, table, ids, times(columns, scales))
end

define(
    :scaled_scatter_add;
    arity = 4:4,
    types = IR.NUMBERS,
    shape = scaled_scatter_shape,
    decomposition = decompose_scaled_scatter,
    kernel = lower_scatter,
    examples = [x -> add(draft(:scaled_scatter_add, [x(5, 3), x(Int64, 9), x(5, 9), x(1, 9)]))],
)

# A matrix product that starts from an array (`ADDS`), or ends in a gate (`GATES`) or a ReLU
# (`RECTIFIES`). Its attributes list these, and the first two take one more argument each.

using ..Engine: ADDS, GATES, RECTIFIES

const EPILOGUES = [[ADDS], [GATES], [RECTIFIES], [ADDS, GATES], [ADDS, RECTIFIES]]

epilogue_arity(steps::Vector{Int})::Int = count(!=(RECTIFIES), steps)

function fused_matmul_shape(node::Node)::ArrayType
    is_known = node.attrs in EPILOGUES && length(node.args) == 2 + epilogue_arity(node.attrs)
    @require node is_known "can't take the steps $(node.attrs) with $(length(node.args)) arguments"
    type, dims = matmul_shape(node)
    for x in node.args[3:end]
        fits = size(x, 1) == dims[1] && IR.broadcasts_to(x.dims, dims)
        @require node fits "of size $(Tuple(dims)) can't take $x"
    end
    return type, dims
end

function decompose_fused_matmul(node::Node)::Node
    y = IR.matmul(node.args[1], node.args[2])
    ADDS in node.attrs && (y = apply(:add, y, node.args[3]))
    return GATES in node.attrs ? gate(node.args[end], y) : RECTIFIES in node.attrs ? gate(y, y) : y
end

function lower_fused_matmul(l::Lowering, node::Node)::View
    a, b = factor_views(l, node)
    function extra(step::Int)::Union{View, Nothing}
        i = findfirst(==(step), node.attrs)
        i === nothing && return nothing
        view = view_of(l, node.args[2 + i])
        return Engine.is_contiguous(view, 1) ? view : dense_view_of(l, node.args[2 + i])
    end
    rectifies, sparse = RECTIFIES in node.attrs, Engine.is_rectified(node.args[2])
    return computed!(l, node) do result
        start, gate = extra(ADDS), extra(GATES)
        return Engine.product_instruction(result, a, b, start, gate, rectifies, sparse, l.width)
    end
end

function example_fused_matmul(steps::Vector{Int}, x::Function)::Node
    args = Node[x(5, 3), x(3, 4), x(5), x(5, 4)]
    return add(draft(:fused_matmul, args[1:(2 + epilogue_arity(steps))]; attrs = steps))
end

define(
    :fused_matmul;
    arity = 2:4,
    attributes = 1:2,
    types = IR.FLOATS,
    shape = fused_matmul_shape,
    decomposition = decompose_fused_matmul,
    kernel = lower_fused_matmul,
    costly = true,
    examples = [x -> example_fused_matmul(steps, x) for steps in EPILOGUES],
)
