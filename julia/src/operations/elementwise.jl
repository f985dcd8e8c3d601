# Elementwise operations, whose arguments broadcast. Most are made from a row of `IR.ELEMENTWISE`.

"The shape rule of an elementwise operation on one element type."
broadcast_shape(node::Node)::ArrayType = (common_type(node), IR.joint_shape(node.args))

function comparison_shape(node::Node)::ArrayType
    return Bool, broadcast_shape(node)[2]
end

"Print `text(operands)` on the arguments of `node`, each broadcast to its size."
function print_broadcast_call(@nospecialize(text), p::Printer, node::Node)::Tensor
    args = Tensor[IR.expanded(p, arg, node.dims) for arg in node.args]
    return emit(p, text(names_of(args)), args, node.type, node.dims)
end

function print_elementwise(p::Printer, node::Node)::Tensor
    return print_as(IR.ELEMENTWISE[node.op].spelling, p, node)
end

function print_as(name::String, p::Printer, node::Node)::Tensor
    return print_broadcast_call(operands -> "\"$name\"($operands)", p, node)
end

function print_comparison(p::Printer, node::Node)::Tensor
    direction = IR.ELEMENTWISE[node.op].spelling
    return print_broadcast_call(operands -> "stablehlo.compare $direction, $operands", p, node)
end

"`IR.mix` by shifts and products."
function mix_by_shifts(node::Node)::Node
    key, index = node.args
    z = apply(:add, key, apply(:multiply, apply(:add, index, 1), IR.GOLDEN))
    for (shift, factor) in ((30, IR.MIX_FIRST), (27, IR.MIX_SECOND), (31, 1))
        z = apply(:multiply, apply(:xor, z, apply(:shift_right, z, shift)), factor)
    end
    return z
end

"The decomposition of each row of `IR.ELEMENTWISE` that has no StableHLO spelling."
const ELEMENTWISE_DECOMPOSITIONS = Dict{Symbol, Function}(:mix => mix_by_shifts)

for (op, (; spelling, arity, types, reference)) in IR.ELEMENTWISE
    compares = op in IR.COMPARISONS
    define(
        op;
        arity = arity:arity,
        types,
        shape = compares ? comparison_shape : broadcast_shape,
        build = node -> apply(node.op, node.args),
        reference = (_, xs...) -> reference.(xs...),
        decomposition = isempty(spelling) ? ELEMENTWISE_DECOMPOSITIONS[op] : nothing,
        stablehlo = isempty(spelling) ? nothing : compares ? print_comparison : print_elementwise,
        elementwise = true,
        differentiable = !(op in (:floor, :round)),
        examples = [x -> apply(op, [x(5, 3), x(1, 3)][1:arity])],
    )
end

# `ifelse.(condition, yes, no)`. Both sides are computed.

function select_shape(node::Node)::ArrayType
    @require node node.args[1].type === Bool "needs a condition of Bools, not $(node.args[1].type)"
    return common_type(node, node.args[2:3]), IR.joint_shape(node.args)
end

print_select(p::Printer, node::Node)::Tensor = print_as("stablehlo.select", p, node)

define(
    :select;
    arity = 3:3,
    shape = select_shape,
    build = node -> IR.select(node.args...),
    reference = (_, condition, yes, no) -> ifelse.(condition, yes, no),
    stablehlo = print_select,
    elementwise = true,
    examples = [x -> IR.select(x(Bool, 5, 3), x(5), x(1, 3))],
)

# A change of element type. Floats round towards zero.

converted(::Type{Bool}, x::Real) = !iszero(x)
converted(T::Type{<:Signed}, x::Real) = x isa Integer ? x % T : unsafe_trunc(T, x)
converted(T::Type{<:AbstractFloat}, x::Real) = T(x)

define(
    :convert;
    arity = 1:1,
    shape = node -> (node.type, node.args[1].dims),
    build = node -> IR.convert_to(node.args[1], node.type),
    reference = (node, x) -> converted.(node.type, x),
    stablehlo = (p, node) -> print_as("stablehlo.convert", p, node),
    elementwise = true,
    examples = [x -> IR.convert_to(x(5, 3), type) for type in IR.ALL_TYPES],
)
