"""
    stop_gradient(x)

`x`, an array or a tree of them, as a constant to every gradient.

    gradient(x -> x * stop_gradient(x), 3.0)  # 3.0
"""
function stop_gradient(@nospecialize(tree))
    return map_tree(x -> x isa Traced ? traced(IR.stop_gradient(x.node), shape(x)) : x, tree)
end

"How `value_and_gradient` runs outside a trace. The package's top level gives it its method."
function eager_value_and_gradient end

"""
    value_and_gradient(f, x) -> (f(x), gradient)

`f(x)` and Enzyme's gradient of it, which has the structure of `x`: a floating-point array or
number, or a tree of them. `f` returns a number, or a tuple whose first element is that number.

Outside [`compile`](@ref) or [`compile_loop`](@ref), each call traces `f` anew, unless Enzyme.jl is
loaded: that differentiates `f` as it stands.

    value_and_gradient(x -> sum(abs2, x), [1.0, 2.0])  # (5.0, [2.0, 4.0])
"""
function value_and_gradient(@nospecialize(f), @nospecialize(x))
    is_tracing() || return eager_value_and_gradient(f, x)
    variables = Node[]
    marked = map_paths("the argument", Any[x]) do path, leaf
        require_single(leaf)
        node = node_of(leaf)
        IR.is_float(node) || throw(HotLoopError("$path holds $(node.type), which has no gradient."))
        push!(variables, IR.variable(node))
        return traced(variables[end], shape(leaf))
    end
    value = within(() -> f(marked), :gradient)
    loss = value isa Union{Tuple, NamedTuple} ? first(value) : value
    if !(loss isa Real && IR.is_float(node_of(loss)))
        throw(HotLoopError(
            "A gradient needs a function that returns one float, not $(summary(loss)).",
        ))
    end
    require_single(loss)
    derived = IR.gradients(node_of(loss), variables)
    return value, map_tree(leaf -> traced(popfirst!(derived), shape(leaf)), x)
end

"""
    gradient(f, x)

Enzyme's gradient of `f` at `x`: the second result of [`value_and_gradient`](@ref).

    gradient(p -> p.a * p.b, (; a = 2.0, b = 3.0))  # (a = 3.0, b = 2.0)
"""
gradient(@nospecialize(f), @nospecialize(x)) = value_and_gradient(f, x)[2]
