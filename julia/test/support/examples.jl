# The `examples` of the records in `IR.OPERATIONS`, as functions with inputs to run them on.

const OPERATION_NAMES = sort!(collect(keys(IR.OPERATIONS)))

"Example `number` of the operation `op`, on the element type `type`. `node` is what it returned."
struct Example
    op::Symbol
    number::Int
    type::DataType
    node::IR.Node
    body::IR.Body
end

Base.show(io::IO, e::Example) = print(io, e.op, " ", e.number, " on ", e.type)

function Example(op, number, type)
    graph, parameters = IR.Graph(), IR.Node[]
    x(T::DataType, dims::Int...) = last(push!(parameters, IR.input(graph, T, collect(Int, dims))))
    x(dims::Int...) = x(type, dims...)
    node = IR.operation(op).examples[number](x)
    results = IR.is_tuple(node) ? IR.results_of(node) : [node]
    return Example(op, number, type, node, IR.Body(parameters, results))
end

function examples_of(op)
    (; examples, types) = IR.operation(op)
    return Example[Example(op, number, T) for number in eachindex(examples) for T in types]
end

"""
Floats are eighths, so that sums of products are exact. Integers include ids that are out of range.
"""
function random_array(rng, node)
    node.type === Bool && return rand(rng, Bool, Tuple(node.dims))
    choices = IR.is_float(node) ? (-16:16) ./ 8 : -2:5
    return convert(Array{node.type}, rand(rng, choices, Tuple(node.dims)))
end

function example_inputs(e, rng = Xoshiro(1))
    return Any[random_array(rng, x) for x in e.body.parameters]
end

"The results of an example, on traced `inputs`."
function traced_results(e, inputs)
    results = IR.inline(e.body, HotLoop.Tracer.nodes_of(collect(Any, inputs)))
    return Any[HotLoop.Tracer.traced(y, y.dims) for y in results]
end

"The loss of a recurrent network with weights `w`, on `xs` of size `(features, batch, time)`."
function recurrent_loss(w, xs)
    final, errors = HotLoop.counted_loop(size(xs, 3), zero(xs[:, :, 1]), xs) do h, x
        return tanh.(w * h .+ x), sum(abs2, h .- x)
    end
    return sum(final) + sum(errors) / length(xs)
end
