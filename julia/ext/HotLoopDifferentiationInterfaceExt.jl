"`AutoHotLoop()`, a back end of DifferentiationInterface.jl. Its operators build on pullbacks."
module HotLoopDifferentiationInterfaceExt

using ADTypes: ADTypes
using DifferentiationInterface: DifferentiationInterface as DI
using HotLoop: HotLoop, Tracer

struct AutoHotLoop <: ADTypes.AbstractADType
    compile::Bool
end

HotLoop.AutoHotLoop(; compile::Bool = false) = AutoHotLoop(compile)

Base.show(io::IO, backend::AutoHotLoop) = print(io, "AutoHotLoop(compile = ", backend.compile, ")")

ADTypes.mode(::AutoHotLoop) = ADTypes.ReverseMode()
DI.check_available(::AutoHotLoop) = true
DI.inplace_support(::AutoHotLoop) = DI.InPlaceNotSupported()

"`f(x, constants...)`, and the gradient in `x` of its sum weighted by `weights`."
function pullback(f, x, weights, constants...)
    (_, y), dx = HotLoop.value_and_gradient(x) do z
        y = f(z, constants...)
        return float(sum(y .* weights)), y
    end
    return y, dx
end

"`run(x, weights, constants...)` gives what `pullback` does."
struct Prepared{SIG, F} <: DI.PullbackPrep{SIG}
    _sig::Val{SIG}
    run::F
end

function DI.prepare_pullback_nokwarg(
    strict::Val,
    f,
    backend::AutoHotLoop,
    x,
    weights::NTuple,
    contexts::Vararg{DI.GeneralizedConstant, C},
) where {C}
    signature = DI.signature(f, backend, x, weights, contexts...; strict)
    run(args...) = pullback(f, args...)
    # For a second derivative this is called inside a trace, which it must join.
    backend.compile && !Tracer.is_tracing() || return Prepared(signature, run)
    return Prepared(signature, HotLoop.compile(run, x, weights[1], map(DI.unwrap, contexts)...))
end

function DI.value_and_pullback(
    f,
    prepared::Prepared,
    backend::AutoHotLoop,
    x,
    weights::NTuple,
    contexts::Vararg{DI.GeneralizedConstant, C},
) where {C}
    DI.check_prep(f, prepared, backend, x, weights, contexts...)
    results = map(w -> prepared.run(x, w, map(DI.unwrap, contexts)...), weights)
    return results[1][1], map(last, results)
end

end
