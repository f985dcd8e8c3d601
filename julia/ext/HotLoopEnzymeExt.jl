"Outside a compiled function, Enzyme.jl differentiates `gradient`'s function as it stands."
module HotLoopEnzymeExt

using Enzyme: Enzyme, Const, EnzymeRules
using HotLoop: HotLoop, Tracer

@noinline keep!(box::Ref{Any}, value) = (box[] = value; nothing)

EnzymeRules.inactive(::typeof(keep!), args...) = nothing
EnzymeRules.inactive(::typeof(HotLoop.stop_gradient), args...) = nothing
EnzymeRules.inactive(::typeof(HotLoop.check), args...) = nothing
EnzymeRules.inactive(::typeof(Tracer.random_bits), args...) = nothing

"The loss. All that `f` returns is kept, since calling it again would draw other random numbers."
function objective(x, f, box::Ref{Any})
    value = f(x)
    keep!(box, value)
    return HotLoop.eager_loss(value)
end

function value_and_gradient(f, x)
    # Losses mix the arrays of `x` with captured ones, as in `vcat(obs, action)`.
    mode, box = Enzyme.set_runtime_activity(Enzyme.Reverse), Ref{Any}()
    derivative, _, _ = Enzyme.gradient(mode, objective, x, Const(f), Const(box))
    return box[], derivative
end

end
