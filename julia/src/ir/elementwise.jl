# Constructors of elementwise operations. They fold constants and drop identities.

"The shape that `args` broadcast to."
function joint_shape(args::Vector{Node})::Shape
    dims = ones(Int, maximum(arg -> length(arg.dims), args))
    for arg in args, (axis, n) in enumerate(arg.dims)
        if n != 1 && dims[axis] != 1 && n != dims[axis]
            shapes = join((Tuple(arg.dims) for arg in args), " and ")
            throw(DimensionMismatch("arrays of sizes $shapes do not broadcast together"))
        end
        dims[axis] = max(dims[axis], n)
    end
    return dims
end

"Apply an operation of `ELEMENTWISE`. The work is done at the smallest shape, then broadcast."
function apply(op::Symbol, args::Vector{Node})::Node
    type, dims = infer(draft(op, args))::ArrayType
    small = Node[unbroadcast(arg) for arg in args]
    op in COMMUTATIVE && sort!(small; by = arg -> arg.id)
    graph = args[1].graph
    result = if all(arg -> arg.op === :constant, small)
        constant(graph, type, ELEMENTWISE[op].reference(Any[arg.value for arg in small]...))
    else
        shorter = length(small) == 1 ? simplified(op, small[1]) : simplified(op, small[1], small[2])
        shorter === nothing ? intern(graph, op, small, type, joint_shape(small)) : shorter
    end
    return broadcast_to(result, dims)
end

apply(op::Symbol, x::Node)::Node = apply(op, Node[x])
apply(op::Symbol, x::Node, y::Node)::Node = apply(op, Node[x, y])
apply(op::Symbol, x::Node, y::Real)::Node = apply(op, x, constant(x.graph, x.type, y))

function simplified(op::Symbol, x::Node)::Union{Node, Nothing}
    return op === :negate && x.op === :negate ? x.args[1] : nothing
end

# Every rule keeps NaN and infinity, so `x * 0` and `x - x` stay. Only a zero's sign may change.
function simplified(op::Symbol, x::Node, y::Node)::Union{Node, Nothing}
    for (a, b) in (op in COMMUTATIVE ? [(x, y), (y, x)] : [(x, y)])
        op in (:add, :subtract, :or, :xor) && is_constant(b, 0) && return a
        op in (:multiply, :divide, :power) && is_constant(b, 1) && return a
        op === :and && b.type === Bool && is_constant(b, 1) && return a
        op === :multiply && is_constant(b, -1) && return apply(:negate, a)
        op === :add && b.op === :negate && return apply(:subtract, a, b.args[1])
    end
    op === :power && is_constant(y, 2) && return apply(:multiply, x, x)
    if op === :subtract && !is_float(x) && x.op === :add && y.op === :constant
        x.args[1] === y && return x.args[2]
        x.args[2] === y && return x.args[1]
    end
    return nothing
end

"`ifelse.(condition, yes, no)`. Both sides are computed."
function select(condition::Node, yes::Node, no::Node)::Node
    dims = joint_shape(Node[condition, yes, no])
    takes_yes = is_constant(condition, 1) || unbroadcast(yes) === unbroadcast(no)
    takes_yes && return broadcast_to(yes, dims)
    is_constant(condition, 0) && return broadcast_to(no, dims)
    small = Node[unbroadcast(condition), unbroadcast(yes), unbroadcast(no)]
    return broadcast_to(add(draft(:select, small)), dims)
end

"`select` on one flag, which tells a back end to skip whatever only `yes` needs."
function when(flag::Node, yes::Node, no::Node)::Node
    (flag.op === :constant || yes === no) && return select(flag, yes, no)
    return add(draft(:when, Node[flag, yes, no]))
end

"Change the element type. Floats round towards zero, and past an integer's range give any value."
function convert_to(x::Node, type::DataType)::Node
    x.type === type && return x
    type === Bool && return apply(:unequal, x, 0)
    small = unbroadcast(x)
    small.op === :constant && type in FLOATS && return constant(x.graph, type, small.value, x.dims)
    return broadcast_to(add(draft(:convert, Node[small]; type)), x.dims)
end
