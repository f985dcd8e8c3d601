# The few StableHLO operations that the loop needs. Shapes are column-major here, as in the IR.

using ..IR: Tensor, names_of, tensor_type, types_of

"The body of a function, as it is being written."
mutable struct Lines
    const io::IOBuffer
    # How many values have been named.
    count::Int
end

Lines() = Lines(IOBuffer(), 0)

"A value with a name that nothing else in the function has."
function fresh!(lines::Lines, type::DataType, dims::Shape)::Tensor
    return Tensor("%x$(lines.count += 1)", type, dims)
end

"Write `operation` with the signature `(args) -> result`, and return the result."
function emit!(lines::Lines, operation::String, args::Vector{Tensor}, type::DataType, dims::Shape)
    result = fresh!(lines, type, dims)
    signature = "($(types_of(args))) -> $(tensor_type(result))"
    println(lines.io, "  $(result.name) = $operation : $signature")
    return result
end

"Name the results of an operation that has several, and write as far as its `=`."
function begin_group!(lines::Lines, like::Vector{Tensor})::Vector{Tensor}
    group = fresh!(lines, Bool, Int[]).name
    print(lines.io, "  $group:$(length(like)) = ")
    return Tensor[Tensor("$group#$(i - 1)", x.type, x.dims) for (i, x) in enumerate(like)]
end

function constant!(lines::Lines, @nospecialize(value::Real), dims::Shape = Int[])::Tensor
    result = fresh!(lines, typeof(value), dims)
    type = tensor_type(result)
    println(lines.io, "  $(result.name) = stablehlo.constant dense<$value> : $type")
    return result
end

function binary!(lines::Lines, name::String, a::Tensor, b::Tensor)::Tensor
    return emit!(lines, "\"stablehlo.$name\"($(a.name), $(b.name))", [a, b], a.type, a.dims)
end

function compare!(lines::Lines, direction::String, a::Tensor, b::Tensor)::Tensor
    return emit!(lines, "stablehlo.compare $direction, $(a.name), $(b.name)", [a, b], Bool, a.dims)
end

function reshape!(lines::Lines, x::Tensor, dims::Shape)::Tensor
    return x.dims == dims ? x : emit!(lines, "stablehlo.reshape $(x.name)", [x], x.type, dims)
end

"A vector of the elements of all of `arrays`."
function concatenate!(lines::Lines, arrays::Vector{Tensor})::Tensor
    args = Tensor[reshape!(lines, x, [prod(x.dims)]) for x in arrays]
    operation = "stablehlo.concatenate $(names_of(args)), dim = 0"
    return emit!(lines, operation, args, args[1].type, [sum(x -> x.dims[1], args)])
end

"`array[(start + 1):stop, ..]`."
function rows!(lines::Lines, array::Tensor, start::Int, stop::Int)::Tensor
    others = array.dims[2:end]
    ranges = String[String["0:$n" for n in reverse(others)]; "$start:$stop"]
    operation = "stablehlo.slice $(array.name) [$(join(ranges, ", "))]"
    return emit!(lines, operation, [array], array.type, Int[stop - start; others])
end

"The indices at which slice `index` of `array`'s last axis starts."
function slice_start!(lines::Lines, array::Tensor, index::Tensor)::Vector{Tensor}
    return Tensor[index; fill(constant!(lines, Int32(0)), length(array.dims) - 1)]
end

"`array[.., index]`, where `index` counts from 0."
function read_slice!(lines::Lines, array::Tensor, index::Tensor)::Tensor
    args = Tensor[array; slice_start!(lines, array, index)]
    dims = Int[array.dims[1:(end - 1)]; 1]
    operation = "stablehlo.dynamic_slice $(names_of(args)), sizes = [$(join(reverse(dims), ", "))]"
    return reshape!(lines, emit!(lines, operation, args, array.type, dims), dims[1:(end - 1)])
end

"`array`, with `array[.., index] = slice`."
function write_slice!(lines::Lines, array::Tensor, index::Tensor, slice::Tensor)::Tensor
    update = reshape!(lines, slice, Int[slice.dims; 1])
    args = Tensor[array; update; slice_start!(lines, array, index)]
    operation = "stablehlo.dynamic_update_slice $(names_of(args))"
    return emit!(lines, operation, args, array.type, array.dims)
end

"""
Write a `while` loop from the values `initial`, and return those that it ends with. `condition` and
`body` are called with the carried values, and write their regions. They return the flag that
continues the loop, and the next values.
"""
function while!(lines::Lines, initial::Vector{Tensor}, condition::Function, body::Function)
    carried = Tensor[fresh!(lines, x.type, x.dims) for x in initial]
    bindings = String["$(x.name) = $(start.name)" for (x, start) in zip(carried, initial)]
    results = begin_group!(lines, initial)
    println(lines.io, "stablehlo.while($(join(bindings, ", "))) : $(types_of(initial))\n  cond {")
    end_region!(lines, Tensor[condition(carried)], "} do {")
    end_region!(lines, body(carried), "}")
    return results
end

function end_region!(lines::Lines, values::Vector{Tensor}, closing::String)::Nothing
    println(lines.io, "  stablehlo.return $(names_of(values)) : $(types_of(values))")
    return println(lines.io, "  $closing")
end
