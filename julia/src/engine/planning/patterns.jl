# Rewrites of common patterns into the fused operations of `operations/fused.jl`. A rule gets a node
# and the number of users of each node below it, and returns the node or an equal value.

const Uses = Dict{Node, Int}

"Whether `node` is an `op` that nothing else uses, so that absorbing it saves its work."
is_sole(node::Node, op::Symbol, uses::Uses)::Bool = node.op === op && get(uses, node, 0) == 1

function fused(op::Symbol, args::Vector{Node}, attrs::Vector{Int} = Int[])::Node
    return IR.add(IR.draft(op, args; attrs))
end

"`[s, x]` if `node` is a number `s` times an array `x`, and has one user. Otherwise `nothing`."
function scaled_parts(node::Node, uses::Uses)::Union{Vector{Node}, Nothing}
    is_sole(node, :multiply, uses) && length(node) > 1 || return nothing
    return length(node.args[1]) == 1 ?
        node.args :
        length(node.args[2]) == 1 ? reverse(node.args) : nothing
end

"Recognise a selection as a ReLU, or as a gate (ReLU's gradient: `x` where a test is positive)."
function rectifiers(node::Node, ::Uses)::Node
    node.op === :select && IR.is_float(node) && IR.is_constant(node.args[2], 0) || return node
    test, x = node.args[1], node.args[3]
    test.op === :less_equal && IR.is_constant(test.args[2], 0) && test.args[1].type === node.type ||
        return node
    return test.args[1] === x ? fused(:relu, Node[x]) : fused(:gate, Node[test.args[1], x])
end

"Make each gate test ReLU's result where there is one, so that ReLU's argument need not be kept."
function share_rectifiers(roots::Vector{Node})::Vector{Node}
    rectified = Set{Node}(node.args[1] for node in IR.reachable(roots) if node.op === :relu)
    replaced = Dict{Node, Node}()
    for node in IR.reachable(roots)
        args = Node[replaced[arg] for arg in node.args]
        if node.op === :gate && node.args[1] in rectified
            args[1] = fused(:relu, Node[args[1]])
        end
        replaced[node] = IR.rebuild(node.graph, node, args)
    end
    return IR.after_pass(share_rectifiers, roots, Node[replaced[root] for root in roots])
end

"""
Move a transpose or slice of a sum of products onto the factors, where it is free and may save work.
"""
function product_layout(node::Node, uses::Uses)::Node
    node.op === :slice || (node.op === :permute && node.attrs == [2, 1]) || return node
    whole = node.args[1].dims
    is_products(x::Node) = x.dims == whole &&
        (is_sole(x, :matmul, uses) || (is_sole(x, :add, uses) && all(is_products, x.args)))
    along(x::Node, axis::Int) = IR.slice(
        x,
        axis,
        IR.window_start(node, axis),
        size(node, axis),
        IR.window_step(node, axis),
    )
    function moved(x::Node)::Node
        a, b = x.args
        x.op === :add && return IR.apply(:add, moved(a), moved(b))
        node.op === :permute && return IR.matmul(IR.transposed(b), IR.transposed(a))
        return IR.matmul(along(along(a, 1), 3), along(along(b, 2), 3))
    end
    return is_products(node.args[1]) ? moved(node.args[1]) : node
end

"The `scatter_add`s that make `node` out of zeros, in order. There are none if anything else does."
function scatters_onto_zeros(node::Node, uses::Uses)::Vector{Node}
    chain = Node[]
    # A link that `sparse_update` made has no count yet.
    while node.op === :scatter_add && get(uses, node, 1) == 1
        node = pushfirst!(chain, node)[1].args[1]
    end
    return IR.is_constant(node, 0) ? chain : Node[]
end

"Rewrite `table ± s * scatter_add(zeros, …)` as a scatter that touches only the columns named."
function sparse_update(node::Node, uses::Uses)::Node
    node.op in (:add, :subtract) && IR.is_float(node) || return node
    orders = node.op === :add ? [node.args, reverse(node.args)] : [node.args]
    # Extend a chain of scatters by one. Rebuilding it onto each new term would be quadratic.
    is_chain(x::Node)::Bool = x.op === :scatter_add && x.args[1].op === :scatter_add
    is_chain(node.args[2]) && reverse!(orders)
    for (table, change) in orders
        parts = scaled_parts(change, uses)
        scale, sparse = parts === nothing ?
            Node[IR.constant(node.graph, node.type, 1), change] :
            parts
        chain = scatters_onto_zeros(sparse, uses)
        !isempty(chain) && table.dims == sparse.dims == node.dims || continue
        node.op === :subtract && (scale = IR.apply(:negate, scale))
        for link in chain
            table = IR.scatter(
                :scatter_add,
                table,
                link.args[2],
                IR.apply(:multiply, scale, link.args[3]),
            )
        end
        return table
    end
    return node
end

"The `window_maximum` whose positions `ids` are, if it pools as many elements as `table` has."
function pooling_of(ids::Node, table::Node)::Union{Node, Nothing}
    unreshaped(ids).op === :result && size(table, 1) == 1 || return nothing
    source = unreshaped(ids).args[1]
    return source.op === :window_maximum && length(source.args[1]) == length(table) ?
        source :
        nothing
end

"Recognise max pooling's values, and its gradient."
function pooling(node::Node, ::Uses)::Node
    node.op in (:gather, :scatter_add) && IR.is_float(node) || return node
    table, pool = node.args[1], pooling_of(node.args[2], node.args[1])
    pool === nothing && return node
    if node.op === :gather
        is_pooled = unreshaped(table) === unreshaped(pool.args[1])
        return is_pooled ? IR.reshape_to(IR.result(pool, 1), node.dims) : node
    end
    IR.is_constant(table, 0) || return node
    positions = IR.result(pool, 2)
    values = IR.reshape_to(node.args[3], positions.dims)
    return IR.reshape_to(fused(:unpool, [positions, values], [size(pool.args[1], 1)]), node.dims)
end

"Rewrite `-(s * x)` as `(-s) * x`, which negates one number and not an array."
function scaled_sign(node::Node, uses::Uses)::Node
    negates = node.op === :negate || (node.op === :subtract && IR.is_constant(node.args[1], 0))
    parts = negates ? scaled_parts(node.args[end], uses) : nothing
    return parts === nothing ? node : IR.apply(:multiply, IR.apply(:negate, parts[1]), parts[2])
end

"Make a `:scatter_add` a `:scaled_scatter_add`, which takes over any scaling of the columns."
function scatter_scales(node::Node, uses::Uses)::Node
    node.op === :scatter_add || return node
    values, scales = node.args[3], IR.constant(node.graph, node.type, 1)
    while is_sole(values, :multiply, uses)
        scale, rest = size(values.args[1], 1) == 1 ? values.args : reverse(values.args)
        size(scale, 1) == 1 && rest.dims == values.dims || break
        values, scales = rest, IR.apply(:multiply, scales, scale)
    end
    return fused(:scaled_scatter_add, Node[node.args[1], node.args[2], values, scales])
end

"Recognise the parts of optimisers: moving averages, and a step scaled by a root mean square."
function optimiser_steps(node::Node, uses::Uses)::Node
    IR.is_float(node) || return node
    if node.op === :add
        left, right = scaled_parts(node.args[1], uses), scaled_parts(node.args[2], uses)
        (left === nothing || right === nothing) && return node
        for (first, (b, y)) in ((left, right), (right, left))
            squares = y.op === :multiply && y.args[1] === y.args[2]
            squares && return fused(:blend_square, Node[first; b; y.args[1]])
        end
        return fused(:blend, Node[left; right])
    elseif node.op === :subtract && is_sole(node.args[2], :divide, uses)
        above, below = node.args[2].args
        parts = scaled_parts(above, uses)
        parts !== nothing && is_sole(below, :add, uses) || return node
        for (root, ϵ) in (below.args, reverse(below.args))
            is_sole(root, :sqrt, uses) &&
                return fused(:descend, Node[node.args[1]; parts; root.args[1]; ϵ])
        end
    end
    return node
end

"Rewrite a sum of elementwise products as a `:dot`, which does not store the products."
function dot_products(node::Node, ::Uses)::Node
    node.op === :sum || return node
    x = node.args[1]
    is_product = x.op === :multiply && all(arg -> arg.dims == x.dims, x.args)
    return is_product ? fused(:dot, x.args, node.attrs) : node
end

# The extra steps of a `:fused_matmul`. Its attributes list these in the order of its further
# arguments.
const ADDS, GATES, RECTIFIES = 1, 2, 3

"Fold an added array, such as a bias, and a ReLU or a gate into the matrix product before them."
function product_epilogue(node::Node, uses::Uses)::Node
    is_product(x::Node) = is_sole(x, :matmul, uses) || is_sole(x, :fused_matmul, uses)
    open(x::Node) = is_product(x) && x.dims == node.dims && all(==(ADDS), x.attrs)
    tall(x::Node) = size(x, 1) == size(node, 1)
    function extended(x::Node, more::Vector{Node}, kind::Int)::Node
        return fused(:fused_matmul, Node[x.args; more], Int[x.attrs; kind])
    end
    if node.op === :add
        for (x, start) in (node.args, reverse(node.args))
            open(x) && isempty(x.attrs) && tall(start) && return extended(x, Node[start], ADDS)
        end
    elseif node.op === :relu && open(node.args[1])
        return extended(node.args[1], Node[], RECTIFIES)
    elseif node.op === :gate && open(node.args[2]) && tall(node.args[1])
        return extended(node.args[2], Node[node.args[1]], GATES)
    end
    return node
end

"Whether a value has the zeros of a ReLU or a gate, looking through at most `depth` other steps."
function is_rectified(node::Node, depth::Int = 4)::Bool
    (; op, args, attrs) = origin(node)
    op === :fused_matmul && return RECTIFIES in attrs || GATES in attrs
    op in (:relu, :gate) && return true
    below(x::Node) = depth > 0 && is_rectified(x, depth - 1)
    op === :multiply && return any(below, args)
    op in (:divide, :negate, :convert) && return below(args[1])
    op === :select && return all(x -> IR.is_constant(x, 0) || below(x), args[2:3])
    return op === :concatenate && all(below, args)
end

"Decompose the composites that the engine has no kernel for, and then apply every rule."
function match_patterns(roots::Vector{Node})::Vector{Node}
    roots = IR.move_out_of_loops(IR.decompose(has_lowering, roots))
    roots = share_rectifiers(IR.rewrite(rectifiers, roots))
    for rule in (
            pooling,
            product_layout,
            sparse_update,
            sparse_reads,
            scaled_sign,
            scatter_scales,
            dot_products,
            batch_slices,
            optimiser_steps,
            product_epilogue,
        )
        roots = IR.rewrite(rule, roots)
    end
    return roots
end
