"""
How arrays cross into and out of `@main`.

- `JAXLIB`: each has its port's shape, and a state's buffer is donated, so XLA updates it in place.
- `REACTANT`: each is a vector, `steps` too, since Reactant transposes arrays of a higher rank.
  Nothing is donated: Reactant inlines `@main` into a function of its own.
"""
@enum Convention JAXLIB REACTANT

is_input(port::Port)::Bool = !IR.is_output(port)
is_result(port::Port)::Bool = port.role === :state || IR.is_output(port)

"The size of a port's array on the device, with room for `capacity` steps if it is per step."
function device_dims(port::Port, capacity::Int)::Shape
    return IR.is_per_step(port) ? Int[port.dims; capacity] : port.dims
end

"The steps, up to `most_steps`, whose data and outputs fit in `most_bytes`. It is at least 1."
function capacity_of(program::Program, most_steps::Int, most_bytes::Int)::Int
    ports = filter(IR.is_per_step, program.ports)
    bytes = sum(port -> length(port.node) * sizeof(port.node.type), ports; init = 0)
    return clamp(most_bytes ÷ max(bytes, 1), 1, most_steps)
end

"""
The private function `@step`, followed by the objectives of any gradients that are not yet derived.
Products are in full precision unless `tf32`. With `cpu`, the text is tuned for XLA's CPU kernels.
"""
function step_function(program::Program; tf32::Bool = false, cpu::Bool = false)::String
    precision = tf32 ? :tf32 : :full
    options = IR.PrintOptions(; entry = "step", precision, for_xla = true, copy_transposes = cpu)
    return IR.atomic_stablehlo(program, options)
end

"Call `@step` on a value for each input port. Returns its results, and the failed check's number."
function call_step!(lines::Lines, ports::Vector{Port}, inputs::Vector{Tensor}, is_last::Tensor)
    args = Tensor[
        reshape!(lines, x, port.dims) for (x, port) in zip(inputs, filter(is_input, ports))
    ]
    push!(args, is_last)
    returned = Tensor[Tensor("", port.node.type, port.dims) for port in ports if is_result(port)]
    results = begin_group!(lines, push!(returned, Tensor("", Int32, Int[])))
    signature = "($(types_of(args))) -> ($(types_of(results)))"
    println(lines.io, "func.call @step($(names_of(args))) : $signature")
    return results[1:(end - 1)], results[end]
end

"""
The size in which the loop carries a result. A step computes with trailing axes of size 1 dropped,
and XLA would not update a state in place if the loop carried it in any other shape.
"""
function carried_dims(port::Port, capacity::Int)::Shape
    return port.role === :output ? device_dims(port, capacity) : IR.trimmed(port.dims)
end

"""
Write the loop, given an array for each input port and `nothing` for the others. Returns the
results, the steps that were tried, and the failed check's number.
"""
function repeat_step!(
    lines::Lines,
    ports::Vector{Port},
    arrays::Vector{Union{Tensor, Nothing}},
    steps::Tensor,
    capacity::Int,
)
    written = findall(is_result, ports)
    none, one = constant!(lines, Int32(0)), constant!(lines, Int32(1))
    initial = Tensor[]
    for i in written
        dims = carried_dims(ports[i], capacity)
        if ports[i].role === :state
            push!(initial, reshape!(lines, arrays[i], dims))
        else
            push!(initial, constant!(lines, zero(ports[i].node.type), dims))
        end
    end

    # The loop carries the results, then the failed check's number, then the steps tried so far.
    function goes_on(carried::Vector{Tensor})::Tensor
        has_more = compare!(lines, "LT", carried[end], steps)
        return binary!(lines, "and", has_more, compare!(lines, "EQ", carried[end - 1], none))
    end
    function take_step(carried::Vector{Tensor})::Vector{Tensor}
        index, current = carried[end], copy(arrays)
        current[written] = carried[1:(end - 2)]
        tried = binary!(lines, "add", index, one)
        inputs = Tensor[
            port.role === :data ? read_slice!(lines, x, index) : x
            for (port, x) in zip(ports, current) if is_input(port)
        ]
        results, failed = call_step!(lines, ports, inputs, compare!(lines, "EQ", tried, steps))
        next = Tensor[]
        for (port, old, new) in zip(ports[written], carried, results)
            if port.role === :output
                push!(next, write_slice!(lines, old, index, new))
            else
                push!(next, reshape!(lines, new, old.dims))
            end
        end
        return push!(next, failed, tried)
    end

    final = while!(lines, push!(initial, none, none), goes_on, take_step)
    return final[1:(end - 2)], final[end], final[end - 1]
end

"""
The function `@main`, which calls the `@step` of [`step_function`](@ref) up to `capacity` times.

With `looped = false` it takes no `steps`, and calls `@step` once. That spares a single call the
cost of a loop, and needs a program without per-step ports.
"""
function main_function(program::Program, convention::Convention, capacity::Int; looped::Bool = true)
    lines, ports = Lines(), program.ports
    crossing(dims::Shape)::Shape = convention === REACTANT ? [prod(dims)] : dims
    parameters = String[]
    function parameter!(type::DataType, dims::Shape, attributes::String)::Tensor
        x = fresh!(lines, type, crossing(dims))
        push!(parameters, "$(x.name): $(tensor_type(x))$attributes")
        return reshape!(lines, x, dims)
    end

    arrays, result_index = Union{Tensor, Nothing}[], 0
    for port in ports
        is_donated = convention === JAXLIB && port.role === :state
        attributes = is_donated ? " {tf.aliasing_output = $result_index : i32}" : ""
        dims = device_dims(port, capacity)
        push!(arrays, is_input(port) ? parameter!(port.node.type, dims, attributes) : nothing)
        result_index += is_result(port)
    end

    one = constant!(lines, Int32(1))
    if looped
        steps = parameter!(Int32, Int[], "")
        results, tried, failed = repeat_step!(lines, ports, arrays, steps, capacity)
    else
        inputs = Tensor[x for x in arrays if x !== nothing]
        results, failed = call_step!(lines, ports, inputs, constant!(lines, true))
        tried = one
    end

    returned = Tensor[
        reshape!(lines, x, crossing(device_dims(port, capacity)))
        for (x, port) in zip(results, filter(is_result, ports))
    ]
    finished = binary!(lines, "subtract", tried, binary!(lines, "minimum", failed, one))
    push!(returned, pair!(lines, finished, failed))
    return """
    func.func @main($(join(parameters, ", "))) -> ($(types_of(returned))) {
    $(String(take!(lines.io)))  return $(names_of(returned)) : $(types_of(returned))
    }
    """
end
