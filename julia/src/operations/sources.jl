# Operations with no arguments.

# A port or a parameter gives an input its value, so it has no reference, StableHLO or lowering.
define(
    :input;
    arity = 0:0,
    attributes = 0:1,
    shape = node -> (node.type, node.dims),
    build = node -> isempty(node.attrs) ? IR.input(node.graph, node.type, node.dims) : add(node),
    examples = [x -> x(3, 2)],
)

# One number. Its attribute is the number itself, or for a float its bits as a Float64.

function constant_shape(node::Node)::ArrayType
    type, bits = node.type, node.attrs[1]
    fits = type === Bool ? 0 <= bits <= 1 : type !== Int32 || bits % Int32 == bits
    @require node fits "of type $type can't be $bits"
    return type, Int[]
end

function build_constant(node::Node)::Node
    bits = node.attrs[1]
    return constant(node.graph, node.type, IR.is_float(node) ? reinterpret(Float64, bits) : bits)
end

function stored_constant(l::Lowering, node::Node)::View
    return Engine.constant_view(l, node.type, node.dims, node.value)
end

define(
    :constant;
    arity = 0:0,
    attributes = 1:1,
    shape = constant_shape,
    build = build_constant,
    reference = node -> node.value,
    stablehlo = (p, node) -> scalar(p, node.value),
    view = stored_constant,
    examples = [x -> constant(x().graph, x().type, 1)],
)

# A constant array, which is its `value`.

function array_shape(node::Node)::ArrayType
    @require node node.value isa Array "has no elements"
    return eltype(node.value), collect(Int, size(node.value))
end

function print_array(p::Printer, node::Node)::Tensor
    elements = join((IR.literal(x) for x in node.value), ", ")
    return emit(p, "stablehlo.constant dense<[$elements]>", node.type, [length(node)])
end

define(
    :array;
    arity = 0:0,
    attributes = 1:1,
    shape = array_shape,
    reference = node -> node.value,
    stablehlo = print_array,
    view = stored_constant,
    examples = [x -> constant(x().graph, x().type[1 0 0; 1 1 0])],
)

# `0, 1, 2, …` in memory order.

lower_iota(l::Lowering, node::Node)::View = computed!(l, node) do result
    builder = Engine.MapBuilder(1, length(node), l.width)
    Engine.count_up!(builder, Engine.dense_operand!(builder, result, true), length(node))
    return Engine.Instruction(builder)
end

define(
    :iota;
    arity = 0:0,
    types = [Int64],
    shape = node -> (Int64, node.dims),
    build = node -> IR.iota(node.graph, node.dims),
    reference = node -> 0:(length(node) - 1),
    stablehlo = (p, node) -> emit(p, "stablehlo.iota dim = 0", Int64, [length(node)]),
    # An elementwise loop counts for itself, so this is stored only when something else reads it.
    view = lower_iota,
    examples = [x -> IR.iota(x().graph, [7, 3])],
)
