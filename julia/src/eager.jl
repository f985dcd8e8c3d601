# Gradients outside a compiled function: by Enzyme.jl if it is loaded, and otherwise by compiling.

function Tracer.eager_value_and_gradient(@nospecialize(f), @nospecialize(x))
    extension = Base.get_extension(@__MODULE__, :HotLoopEnzymeExt)
    extension === nothing && return compile(y -> value_and_gradient(f, y), x)(x)
    if haskey(task_local_storage(), :hotloop_eager_gradient)
        throw(HotLoopError("With Enzyme.jl loaded, gradients nest only inside `compile`."))
    end
    variables = own_variables("the argument", x)
    return task_local_storage(:hotloop_eager_gradient, true) do
        derive = Base.invokelatest(getglobal, extension, :value_and_gradient)
        Base.invokelatest(derive, f, variables)
    end
end

"""
A copy of a tree of floats, with the narrowest types. Enzyme.jl gives each block of memory one
gradient, so leaves that shared theirs would get the sum of both.
"""
function own_variables(path::String, @nospecialize(tree))
    if Tracer.is_branch(tree)
        children = Any[own_variables("$path.$name", child) for (name, child) in pairs(tree)]
        return tree isa Vector ?
            map(identity, children) :
            tree isa Tuple ? Tuple(children) : NamedTuple{keys(tree)}(Tuple(children))
    elseif tree isa Union{AbstractFloat, AbstractArray{<:AbstractFloat}}
        return ndims(tree) == 0 ? tree[] : collect(tree)
    end
    kind = tree isa Union{Number, AbstractArray} ? eltype(tree) : typeof(tree)
    throw(HotLoopError("$path holds $kind, which has no gradient."))
end

"The number to differentiate, of what a function returned."
eager_loss(value::AbstractFloat) = value
eager_loss(value::Union{Tuple, NamedTuple}) = eager_loss(first(value))
eager_loss(value) = throw(HotLoopError(
    "A gradient needs a function that returns one float, not $(summary(value)).",
))
