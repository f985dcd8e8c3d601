"""
How arrays cross into and out of `@main`.

- `JAXLIB`: each has its port's shape, and a state's buffer is donated, so XLA updates it in place.
- `REACTANT`: each is a vector, `steps` too, since Reactant transposes arrays of a higher rank.
  Nothing is donated: Reactant inlines `@main` into a function of its own.
"""
@enum Convention JAXLIB REACTANT

is_input(port::Port)::Bool = !IR.is_output(port)
is_result(port::Port)::Bool = port.role === :state || IR.is_output(port)

"The steps, up to `most_steps`, whose data and outputs fit in `most_bytes`. It is at least 1."
function capacity_of(program::Program, most_steps::Int, most_bytes::Int)::Int
    ports = filter(IR.is_per_step, program.ports)
    bytes = sum(port -> length(port.node) * sizeof(port.node.type), ports; init = 0)
    return clamp(most_bytes ÷ max(bytes, 1), 1, most_steps)
end

"""
The private function `@step`, followed by the objectives of any gradients that are not yet derived.
Products are in full precision unless `tf32`. With `cpu`, the text is tuned for XLA's CPU kernels,
and with `gpu` for a GPU's, which needs the gradients derived.
"""
function step_function(
    program::Program;
    tf32::Bool = false,
    cpu::Bool = false,
    gpu::Bool = false,
)::String
    precision = tf32 ? :tf32 : :full
    tuning = (; copy_transposes = cpu, read_stored = cpu, batch_twins = gpu)
    options = IR.PrintOptions(; entry = "step", precision, for_xla = true, tuning...)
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
Write the loop, given an array for each input port and `nothing` for the others. Returns the
results, the steps that were tried, and the failed check's number.
"""
function repeat_step!(
    lines::Lines,
    ports::Vector{Port},
    arrays::Vector{Union{Tensor, Nothing}},
    steps::Tensor,
    capacity::Int,
    bundles::Vector{Bundle},
)
    written = findall(is_result, ports)
    none, one = constant!(lines, Int32(0)), constant!(lines, Int32(1))
    initial = map(bundles) do bundle
        (; role, node), dims = ports[bundle[1]], bundle_dims(ports[bundle])
        role === :state && return join!(lines, ports[bundle], Tensor[arrays[i] for i in bundle])
        return constant!(lines, zero(node.type), role === :output ? Int[dims; capacity] : dims)
    end
    function by_port(carried::Vector{Tensor})::Vector{Union{Tensor, Nothing}}
        current = copy(arrays)
        for (bundle, x) in zip(bundles, carried)
            current[bundle] = split!(lines, ports[bundle], x)
        end
        return current
    end

    # The loop carries the bundles, then the failed check's number, then the steps tried so far.
    function goes_on(carried::Vector{Tensor})::Tensor
        has_more = compare!(lines, "LT", carried[end], steps)
        return binary!(lines, "and", has_more, compare!(lines, "EQ", carried[end - 1], none))
    end
    function take_step(carried::Vector{Tensor})::Vector{Tensor}
        index, current = carried[end], by_port(carried)
        tried = binary!(lines, "add", index, one)
        inputs = Tensor[
            port.role === :data ? read_slice!(lines, x, index) : x
            for (port, x) in zip(ports, current) if is_input(port)
        ]
        results, failed = call_step!(lines, ports, inputs, compare!(lines, "EQ", tried, steps))
        current[written] = results
        next = Tensor[]
        for (bundle, old) in zip(bundles, carried)
            new = join!(lines, ports[bundle], Tensor[current[i] for i in bundle])
            is_output = ports[bundle[1]].role === :output
            push!(next, is_output ? write_slice!(lines, old, index, new) : new)
        end
        return push!(next, failed, tried)
    end

    final = while!(lines, Tensor[initial; none; none], goes_on, take_step)
    return Vector{Tensor}(by_port(final)[written]), final[end], final[end - 1]
end

"""
The function `@main`, which calls the `@step` of [`step_function`](@ref) up to `capacity` times.

With `looped = false` it takes no `steps`, and calls `@step` once. That spares a single call the
cost of a loop, and needs a program without per-step ports. With `gpu`, the loop carries short
arrays in bundles.
"""
function main_function(
    program::Program,
    convention::Convention,
    capacity::Int;
    looped::Bool = true,
    gpu::Bool = false,
)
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
        bundles = bundles_of(ports, gpu)
        results, tried, failed = repeat_step!(lines, ports, arrays, steps, capacity, bundles)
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
    push!(returned, concatenate!(lines, [finished, failed]))
    return """
    func.func @main($(join(parameters, ", "))) -> ($(types_of(returned))) {
    $(String(take!(lines.io)))  return $(names_of(returned)) : $(types_of(returned))
    }
    """
end
