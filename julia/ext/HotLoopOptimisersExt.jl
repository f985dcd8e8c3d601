"""
Optimisers.jl's rules as optimisers, for `optimiser_state` and `optimise`. Most are traced as they
are written. The few that branch on a value have a method here that selects instead.
"""
module HotLoopOptimisersExt

using HotLoop: HotLoop, Models, check, map_tree, when
using HotLoop.Tracer: Traced, TracedArray
using LinearAlgebra: norm
using Optimisers: Optimisers, AbstractRule, AccumGrad, ClipNorm, OptimiserChain, RAdam, Rprop

struct Wrapped <: Models.Optimiser
    rule::AbstractRule
end

HotLoop.optimiser_state(rule::AbstractRule, params) = HotLoop.optimiser_state(Wrapped(rule), params)

function HotLoop.optimise(rule::AbstractRule, params, grads, state)
    return HotLoop.optimise(Wrapped(rule), params, grads, state)
end

"Rules work on arrays only."
as_array(x) = ndims(x) == 0 ? fill(x[], 1) : x

"A loop updates its state in place, so it keeps each number in an array."
stored(x) = x isa Number && !(x isa Traced) ? fill(x) : x

"A rule may change its state in place, but `optimise` changes nothing."
loaded(x) = x isa Array ? (ndims(x) == 0 ? x[] : copy(x)) : x

Models.slots(o::Wrapped, x) = map_tree(stored, Optimisers.init(o.rule, as_array(x)))

function Models.rule(o::Wrapped, x, g, slots, _)
    old, weights = map_tree(loaded, slots), copy(as_array(x))
    new, change = Optimisers.apply!(o.rule, old, weights, as_array(g))
    stepped = change === nothing ? weights : eltype(x).(weights .- change)
    # A rule that writes into its state would keep that state's precision.
    kept = map_tree((a, b) -> a === nothing ? b : stored(eltype(a).(b)), old, new)
    return ndims(x) == 0 ? stepped[1] : stepped, kept
end

"Rectified Adam (Liu et al. 2019, arXiv:1908.03265), with plain momentum while ρ is at most 4."
function Optimisers.apply!(o::RAdam, (m, v, powers, t), x::TracedArray, g)
    T = eltype(x)
    β1, β2 = T.(o.beta)
    m, v = β1 .* m .+ (1 - β1) .* g, β2 .* v .+ (1 - β2) .* g.^2
    limit = 2 / (1 - β2) - 1
    ρ = limit - 2t * powers[2] / (1 - powers[2])
    rectifier = sqrt((ρ - 4) * (ρ - 2) * limit / ((limit - 4) * (limit - 2) * ρ))
    scale = ifelse.(ρ > 4, rectifier ./ (sqrt.(v ./ (1 - powers[2])) .+ T(o.epsilon)), 1)
    return (m, v, powers .* (β1, β2), t + 1), T(o.eta) / (1 - powers[1]) .* m .* scale
end

"Rprop: a step grows while its gradient keeps its sign, and shrinks and pauses when that turns."
function Optimisers.apply!(o::Rprop, (previous, steps), x::TracedArray, g)
    (shrink, grow), (least, most) = eltype(x).(o.ell), eltype(x).(o.gamma)
    agreement = previous .* g
    steps = ifelse.(agreement .< 0, max.(shrink .* steps, least), steps)
    steps = ifelse.(agreement .> 0, min.(grow .* steps, most), steps)
    kept = ifelse.(agreement .< 0, 0, g)
    return (kept, steps), steps .* sign.(kept)
end

function Optimisers.apply!(o::ClipNorm, state, x::TracedArray, g)
    # An order that is passed in `hyper` is traced, and only the general formula can take that.
    size = o.p isa Traced ?
        ifelse(isinf(o.p), maximum(abs, g), sum(abs.(g).^o.p)^inv(o.p)) :
        norm(g, o.p)
    o.throw && check(isfinite(size), "a gradient's norm is not finite")
    return state, g .* eltype(x)(min(o.omega / size, 1))
end

"The new states of `rules`, and the change that they make of `g`, each passing it to the next."
function through(rules::Tuple, states::Tuple, x::TracedArray, g)
    isempty(rules) && return (), g
    rule, state, later, later_states = rules[1], states[1], Base.tail(rules), Base.tail(states)
    if rule isa OptimiserChain
        new, change = through((rule.opts..., later...), (state..., later_states...), x, g)
        return (new[1:length(state)], new[(length(state) + 1):end]...), change
    elseif rule isa AccumGrad
        # The rules after it take a step only once it has the mean of `n` gradients.
        total, count = state
        total, is_due = ifelse.(count == 1, 0, total) .+ g ./ rule.n, count == rule.n
        new, change = when(
            () -> through(later, later_states, x, total),
            is_due,
            (later_states, zero(x)),
        )
        return ((total, ifelse(is_due, one(count), count + one(count))), new...), change
    end
    state, change = Optimisers.apply!(rule, state, x, g)
    new, change = through(later, later_states, x, change)
    return (state, new...), change
end

Optimisers.apply!(o::OptimiserChain, states, x::TracedArray, g) = through(o.opts, states, x, g)

function Optimisers.apply!(o::AccumGrad, state, x::TracedArray, g)
    (new,), change = through((o,), (state,), x, g)
    return new, change
end

end
