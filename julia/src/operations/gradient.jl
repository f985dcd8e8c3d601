# Gradients, and the marks that say where they start and stop. The pass `differentiate` removes all
# three, so the engine lowers none of them.

# `variable` marks a value to differentiate by, and `stop` hides one from every gradient.
for (op, marked) in (:variable => IR.variable, :stop => IR.stop_gradient)
    define(
        op;
        arity = 1:1,
        attributes = op === :variable ? (1:1) : (0:0),
        types = IR.FLOATS,
        shape = like_argument,
        reference = (_, x) -> x,
        decomposition = node -> node.args[1],
        differentiable = op === :variable,
        examples = [x -> marked(x(5, 3))],
    )
end

# The gradient of the `IR.Objective` that is its `value`, with one result for each active argument.

function gradient_shape(node::Node)::Vector{ArrayType}
    @require node node.value isa IR.Objective "has no objective"
    (; body, active) = node.value::IR.Objective
    fits = map(array_type, body.parameters) == map(array_type, node.args)
    fits &= active in eachindex(node.args) && all(IR.is_float, node.args[1:active])
    @require node fits "has an objective that doesn't fit its arguments"
    is_scalar = map(length, body.results) == [1] && IR.is_float(body.results[1])
    @require node is_scalar "needs an objective that gives one float"
    return map(array_type, node.args[1:active])
end

"Central differences, which need Float64s."
function gradient_reference(node::Node, @nospecialize(args...))::Vector{Any}
    (; body, active), h = node.value::IR.Objective, 1.0e-6
    function moved(i::Int, element::Int, by::Float64)::Float64
        values = Any[copy(x) for x in args]
        values[i][element] += by
        return only(only(IR.interpret(body, values)))
    end
    slope(i::Int, element::Int) = (moved(i, element, h) - moved(i, element, -h)) / 2h
    return Any[slope.(i, eachindex(args[i])) for i in 1:active]
end

function print_gradient(p::Printer, node::Node)::Vector{Tensor}
    objective = node.value::IR.Objective
    push!(p.objectives, objective)
    args = Tensor[ranked(p, arg, length(arg.dims)) for arg in node.args]
    activity = String[
        "#enzyme.activity<enzyme_$(i <= objective.active ? "active" : "const")>"
        for i in eachindex(args)
    ]
    push!(args, scalar(p, one(objective.body.results[1].type)))
    name, active = fresh(p, Int64, Int[]).name, args[1:objective.active]
    println(
        p.io,
        "  $name:$(objective.active) = \"enzyme.autodiff\"($(names_of(args))) ",
        "<{fn = @objective$(length(p.objectives)), activity = [$(join(activity, ", "))], ",
        "ret_activity = [#enzyme.activity<enzyme_activenoneed>]}> : ",
        "($(types_of(args))) -> ($(types_of(active)))",
    )
    return IR.numbered_results(name, active)
end

function example_gradient(x::Function)::Node
    a, b = IR.variable(x(3)), IR.variable(x())
    loss = IR.reduce_along(:sum, apply(:multiply, apply(:sin, apply(:multiply, a, b)), x(3)), [1])
    return IR.gradients(loss, [a, b])[1].args[1]
end

define(
    :gradient;
    arity = at_least(1),
    attributes = 1:1,
    types = [Float64],
    shape = gradient_shape,
    reference = gradient_reference,
    stablehlo = print_gradient,
    costly = true,
    examples = [example_gradient],
)
