# The module that Reactant is given: a program's step, with its gradients still to be derived, inside
# a `while`. Every array crosses as a vector, since Reactant transposes those of a higher rank.

"The most steps in one call of the module, and the bytes that their data and outputs should fit in."
const MOST_STEPS, STEP_BYTES = 256, 2^20

"How many steps the module has room for. Shapes are static, so a shorter run is padded."
function capacity_of(program::Program)::Int
    ports = filter(IR.is_per_step, program.ports)
    bytes = sum(port -> length(port.node) * sizeof(port.node.type), ports; init = 0)
    return clamp(STEP_BYTES ÷ max(bytes, 1), 1, MOST_STEPS)
end

is_result(port::IR.Port)::Bool = port.role === :state || IR.is_output(port)

held_dims(port::IR.Port, capacity::Int)::IR.Shape = IR.is_per_step(port) ?
    Int[port.dims; capacity] :
    port.dims

"Operations as lines of text, with a name for each value."
struct Block
    io::IOBuffer
    prefix::String
end

function operation!(block::Block, text::String)::String
    name = "%$(block.prefix)$(position(block.io))"
    println(block.io, "  $name = $text")
    return name
end

const INDEX, FLAG = "tensor<i64>", "tensor<i1>"

reshape!(block::Block, x::String, type::DataType, from::IR.Shape, to::IR.Shape) = operation!(
    block,
    "stablehlo.reshape $x : ($(IR.tensor_type(type, from))) -> $(IR.tensor_type(type, to))",
)

"The indices, and their types, at which step `%i` of a per-step port starts."
function step_start(port::IR.Port)::Tuple{String, String}
    return "%i" * ", %zero"^length(port.dims), INDEX * ", $INDEX"^length(port.dims)
end

function read_step!(block::Block, port::IR.Port, held::String, capacity::Int)::String
    type, dims, (start, indices) = port.node.type, Int[port.dims; 1], step_start(port)
    slice = operation!(
        block,
        "stablehlo.dynamic_slice $held, $start, sizes = [$(join(reverse(dims), ", "))] : " *
            "($(IR.tensor_type(type, held_dims(port, capacity))), $indices) -> " *
            IR.tensor_type(type, dims),
    )
    return reshape!(block, slice, type, dims, port.dims)
end

function write_step!(block::Block, port::IR.Port, held::String, x::String, capacity::Int)::String
    type, dims, (start, indices) = port.node.type, Int[port.dims; 1], step_start(port)
    slice, whole = reshape!(block, x, type, port.dims, dims),
        IR.tensor_type(type, held_dims(port, capacity))
    return operation!(
        block,
        "stablehlo.dynamic_update_slice $held, $slice, $start : " *
            "($whole, $(IR.tensor_type(type, dims)), $indices) -> $whole",
    )
end

"One step on the values `held` for each port. Gives its text, and the values for the next step."
function loop_body(program::Program, held::Vector{String}, capacity::Int)
    block, ports = Block(IOBuffer(), "b"), program.ports
    inputs, results = findall(!IR.is_output, ports), findall(is_result, ports)
    step_type(i::Int) = IR.tensor_type(ports[i].node.type, ports[i].dims)
    args = String[
        ports[i].role === :data ? read_step!(block, ports[i], held[i], capacity) : held[i]
        for i in inputs
    ]
    returned = String[map(step_type, results); fill(FLAG, length(program.checks))]
    println(
        block.io,
        isempty(returned) ? "  " : "  %step:$(length(returned)) = ",
        "func.call @step($(join(args, ", "))) : ($(join(map(step_type, inputs), ", "))) -> ",
        "($(join(returned, ", ")))",
    )
    failed = "%zero"
    for k in length(program.checks):-1:1
        number = operation!(block, "stablehlo.constant dense<$k> : $INDEX")
        flag = "%step#$(length(results) + k - 1)"
        failed = operation!(block, "stablehlo.select $flag, $failed, $number : $FLAG, $INDEX")
    end
    next = String[operation!(block, "stablehlo.add %i, %one : $INDEX"), failed]
    for (k, i) in enumerate(results)
        new = "%step#$(k - 1)"
        push!(
            next,
            ports[i].role === :output ? write_step!(block, ports[i], held[i], new, capacity) : new,
        )
    end
    return String(take!(block.io)), next
end

"The step as a private function. Unless a product names its precision, a GPU rounds it to TF32."
function step_function(program::Program)::String
    return IR.stablehlo(program, IR.PrintOptions(entry = "step", precision = :full))
end

"""
A module whose `@main` takes a count of steps, up to `capacity`, and then the input ports. It returns
the steps taken, the number of the check that stopped the last of them (or 0), and then the states and
outputs. After a failed check those are that step's, and must be thrown away.
"""
function loop_module(program::Program, capacity::Int)::String
    block, ports = Block(IOBuffer(), "m"), program.ports
    inputs, results = findall(!IR.is_output, ports), findall(is_result, ports)
    dims = IR.Shape[held_dims(port, capacity) for port in ports]
    held_type(i::Int) = IR.tensor_type(ports[i].node.type, dims[i])
    flat_type(i::Int) = IR.tensor_type(ports[i].node.type, [prod(dims[i])])
    count = reshape!(block, "%count", Int64, [1], Int[])
    initial = map(eachindex(ports)) do i
        type = ports[i].node.type
        IR.is_output(ports[i]) ?
            operation!(block, "stablehlo.constant dense<$(zero(type))> : $(held_type(i))") :
            reshape!(block, "%port$i", type, [prod(dims[i])], dims[i])
    end
    held = String[is_result(ports[i]) ? "%held$i" : initial[i] for i in eachindex(ports)]
    body, next = loop_body(program, held, capacity)
    carried = join(String[INDEX; INDEX; map(held_type, results)], ", ")
    print(
        block.io,
        """
          %zero = stablehlo.constant dense<0> : $INDEX
          %one = stablehlo.constant dense<1> : $INDEX
          %loop:$(length(next)) = stablehlo.while(%i = %zero, %failed = %zero\
        $(join(String[", $(held[i]) = $(initial[i])" for i in results]))) : $carried
          cond {
          %more = stablehlo.compare LT, %i, $count : ($INDEX, $INDEX) -> $FLAG
          %fine = stablehlo.compare EQ, %failed, %zero : ($INDEX, $INDEX) -> $FLAG
          %both = stablehlo.and %more, %fine : $FLAG
          stablehlo.return %both : $FLAG
          } do {
        $body  stablehlo.return $(join(next, ", ")) : $carried
          }
        """,
    )
    values = String[reshape!(block, "%loop#$k", Int64, Int[], [1]) for k in 0:1]
    for (k, i) in enumerate(results)
        push!(
            values,
            reshape!(block, "%loop#$(k + 1)", ports[i].node.type, dims[i], [prod(dims[i])]),
        )
    end
    parameters = join(String[", %port$i: $(flat_type(i))" for i in inputs])
    returned = join(String["tensor<1xi64>"; "tensor<1xi64>"; map(flat_type, results)], ", ")
    return """
    module {
    func.func @main(%count: tensor<1xi64>$parameters) -> ($returned) {
    $(String(take!(block.io)))  return $(join(values, ", ")) : $returned
    }
    $(step_function(program))}
    """
end
