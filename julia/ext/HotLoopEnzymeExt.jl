"Enzyme.jl differentiates a function that can't be traced, as it stands."
module HotLoopEnzymeExt

using Enzyme: Enzyme, Const, EnzymeRules
using HotLoop: HotLoop, Tracer

@noinline keep!(box::Ref{Any}, value) = (box[] = value; nothing)

EnzymeRules.inactive(::typeof(keep!), args...) = nothing
EnzymeRules.inactive(::typeof(HotLoop.stop_gradient), args...) = nothing
EnzymeRules.inactive(::typeof(HotLoop.check), args...) = nothing
EnzymeRules.inactive(::typeof(Tracer.random_bits), args...) = nothing
# A nested gradient throws when it is reached, so Enzyme.jl need not compile it.
EnzymeRules.inactive(::typeof(Tracer.eager_value_and_gradient), args...) = nothing

"The loss. All that `f` returns is kept, since calling it again would draw other random numbers."
function objective(xs::Tuple, f, box::Ref{Any})
    value = f(xs...)
    keep!(box, value)
    return value isa Union{Tuple, NamedTuple} ? first(value) : value
end

function value_and_gradient(f, xs::Tuple)
    # Losses mix the arrays of `xs` with captured ones, as in `vcat(obs, action)`.
    mode, box = Enzyme.set_runtime_activity(Enzyme.Reverse), Ref{Any}()
    derivative, _, _ = Enzyme.gradient(mode, objective, xs, Const(f), Const(box))
    return box[], derivative
end

end
