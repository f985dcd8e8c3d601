# An optimiser is `slots`, which makes its memory for one array, and `rule`, which takes one step.
# Settings may be traced, so that they change without compiling.

abstract type Optimiser end

"Whether a setting is known to be zero, so that its term can be left out."
is_off(setting)::Bool = setting isa Real && !(setting isa Traced) && iszero(setting)

"An exponential moving average that keeps the fraction `β` of its past."
average(past, new, β) = like(past, β) .* past .+ like(past, 1 - β) .* new

"""
    SGD(lr; momentum = 0, dampening = 0, nesterov = false)

Gradient descent, with momentum in torch's form: the first velocity is the first gradient.

```julia
o, w = SGD(0.1; momentum = 0.9), [1.0]
first(optimise(o, w, [2.0], optimiser_state(o, w))) ≈ [0.8]  # true
```
"""
struct SGD <: Optimiser
    lr::Real
    momentum::Real
    dampening::Real
    nesterov::Bool
end

function SGD(lr::Real; momentum::Real = 0, dampening::Real = 0, nesterov::Bool = false)
    return SGD(lr, momentum, dampening, nesterov)
end

slots(o::SGD, x) = is_off(o.momentum) ? (;) : (; velocity = zero(x))

function rule(o::SGD, x, g, slots, t)
    is_off(o.momentum) && return x .- like(x, o.lr) .* g, slots
    share = is_off(o.dampening) ? 1 : 1 - (t > 1) * o.dampening
    velocity = like(x, o.momentum) .* slots.velocity .+ like(x, share) .* g
    direction = o.nesterov ? g .+ like(x, o.momentum) .* velocity : velocity
    return x .- like(x, o.lr) .* direction, (; velocity)
end

"""
    Adagrad(lr; ϵ = 1e-10, lr_decay = 0)

Duchi et al. 2011, JMLR 12, with torch's defaults.

```julia
o, w = Adagrad(0.1), [1.0]
first(optimise(o, w, [2.0], optimiser_state(o, w))) ≈ [0.9]  # true
```
"""
struct Adagrad <: Optimiser
    lr::Real
    ϵ::Real
    lr_decay::Real
end

Adagrad(lr::Real; ϵ::Real = 1.0e-10, lr_decay::Real = 0) = Adagrad(lr, ϵ, lr_decay)

slots(::Adagrad, x) = (; squares = zero(x))

function rule(o::Adagrad, x, g, slots, t)
    lr = is_off(o.lr_decay) ? o.lr : o.lr / (1 + (t - 1) * o.lr_decay)
    squares = slots.squares .+ g.^2
    return x .- like(x, lr) .* g ./ (sqrt.(squares) .+ like(x, o.ϵ)), (; squares)
end

"""
    RMSprop(lr; α = 0.99, ϵ = 1e-8, momentum = 0, centered = false)

Tieleman and Hinton 2012, in torch's form: `ϵ` is added after the square root.

```julia
o, w = RMSprop(0.01), [1.0]
first(optimise(o, w, [20.0], optimiser_state(o, w))) ≈ [0.9]  # true
```
"""
struct RMSprop <: Optimiser
    lr::Real
    α::Real
    ϵ::Real
    momentum::Real
    centered::Bool
end

function RMSprop(
    lr::Real;
    α::Real = 0.99,
    ϵ::Real = 1.0e-8,
    momentum::Real = 0,
    centered::Bool = false,
)
    return RMSprop(lr, α, ϵ, momentum, centered)
end

function slots(o::RMSprop, x)
    moments = o.centered ? (; m = zero(x), v = zero(x)) : (; v = zero(x))
    return is_off(o.momentum) ? moments : merge(moments, (; velocity = zero(x)))
end

function rule(o::RMSprop, x, g, slots, t)
    slots = merge(slots, (; v = average(slots.v, g.^2, o.α)))
    o.centered && (slots = merge(slots, (; m = average(slots.m, g, o.α))))
    spread = sqrt.(o.centered ? slots.v .- slots.m.^2 : slots.v) .+ like(x, o.ϵ)
    is_off(o.momentum) && return x .- like(x, o.lr) .* g ./ spread, slots
    velocity = like(x, o.momentum) .* slots.velocity .+ g ./ spread
    return x .- like(x, o.lr) .* velocity, merge(slots, (; velocity))
end

"""
    Adam(lr; β1 = 0.9, β2 = 0.999, ϵ = 1e-8, weight_decay = 0, amsgrad = false, early_ϵ = false)

Kingma and Ba 2014, arXiv:1412.6980. Weight decay is decoupled, as in AdamW (arXiv:1711.05101).
`amsgrad` divides by the largest second moment so far. `early_ϵ` adds `ϵ` before the second moment's
bias is corrected, as torch's `SparseAdam` does.

```julia
o, w = Adam(0.1), [1.0]
first(optimise(o, w, [20.0], optimiser_state(o, w))) ≈ [0.9]  # true
```
"""
struct Adam <: Optimiser
    lr::Real
    β1::Real
    β2::Real
    ϵ::Real
    "What each step multiplies the weights by."
    shrink::Real
    amsgrad::Bool
    early_ϵ::Bool
end

function Adam(
    lr::Real;
    β1::Real = 0.9,
    β2::Real = 0.999,
    ϵ::Real = 1.0e-8,
    weight_decay::Real = 0,
    amsgrad::Bool = false,
    early_ϵ::Bool = false,
)
    shrink = weight_decay === 0 ? 1 : 1 - lr * weight_decay
    return Adam(lr, float(β1), float(β2), ϵ, shrink, amsgrad, early_ϵ)
end

function slots(o::Adam, x)
    return o.amsgrad ? (; m = zero(x), v = zero(x), peak = zero(x)) : (; m = zero(x), v = zero(x))
end

function rule(o::Adam, x, g, slots, t)
    m, v = average(slots.m, g, o.β1), average(slots.v, g.^2, o.β2)
    peak = o.amsgrad ? max.(slots.peak, v) : v
    # Both bias corrections are moved onto the scalars.
    correction = sqrt(1 - o.β2^t)
    size = like(x, o.lr * correction / (1 - o.β1^t))
    ϵ = like(x, o.early_ϵ ? o.ϵ : o.ϵ * correction)
    stepped = like(x, o.shrink) .* x .- size .* m ./ (sqrt.(peak) .+ ϵ)
    return stepped, o.amsgrad ? (; m, v, peak) : (; m, v)
end

"""
    Penalised(optimiser, λ)

`optimiser` on the loss plus `λ / 2` times the squared weights: torch's coupled `weight_decay`.

```julia
o, w = Penalised(SGD(0.1), 2.0), [1.0]
first(optimise(o, w, [0.0], optimiser_state(o, w))) ≈ [0.8]  # true
```
"""
struct Penalised <: Optimiser
    inner::Optimiser
    λ::Real
end

slots(o::Penalised, x) = slots(o.inner, x)
rule(o::Penalised, x, g, slots, t) = rule(o.inner, x, g .+ like(x, o.λ) .* x, slots, t)

"Whether a leaf holds floats. Others, such as ids and activation functions, are left as they are."
is_learnt(x)::Bool = !is_static(x) && eltype(x) <: AbstractFloat

"""
    optimiser_state(optimiser, params)

The state that [`optimise`](@ref) starts from: a step count, and the memory for each array.

```julia
optimiser_state(Adam(0.1), [1.0]).slots == (; m = [0], v = [0])  # true
```
"""
function optimiser_state(o::Optimiser, params)
    memory = map_leaves(x -> is_learnt(x) ? slots(o, x) : nothing, params; form = :named)
    return (; steps = fill(0), slots = memory)
end

"""
    optimise(optimiser, params, grads, state) -> (params, state)

One step on an array, or on a tree of them. `grads` has the structure of `params`, and `state` comes
from [`optimiser_state`](@ref) or the step before.

```julia
w, optimiser = [1.0, 2.0], SGD(0.5)
w, state = optimise(optimiser, w, [2.0, 2.0], optimiser_state(optimiser, w))
w == [0, 1]  # true
```
"""
function optimise(o::Optimiser, params, grads, state)
    steps = state.steps .+ 1
    memory = Any[]
    stepped = map_leaves(params, grads, state.slots) do x, g, slots
        new, slots = is_learnt(x) ? rule(o, x, g, slots, steps) : (x, slots)
        push!(memory, slots)
        return new
    end
    return stepped, (; steps, slots = map_leaves(_ -> popfirst!(memory), params; form = :named))
end

"""
    optimise_columns(optimiser, table, ids, grads, state) -> (table, state)

One step on columns `ids` of a table, given a gradient column for each id. Gradients of a repeated
id add up. Other columns and their memory stay as they are, as with torch's `SparseAdam`.

```julia
table, o = zeros(1, 3), SGD(1.0)
table, _ = optimise_columns(o, table, [3, 3], [1.0 2.0], optimiser_state(o, table))
table == [0 0 -3]  # true
```
"""
function optimise_columns(o::Optimiser, table, ids, grads, state)
    steps = state.steps .+ 1
    if o isa SGD && is_off(o.momentum)
        # The step is linear in the gradient and ignores the weights, so repeated ids need no
        # merging.
        change, slots = rule(o, like(grads, 0), grads, state.slots, steps)
        return scatter_add(table, ids, change), (; steps, slots)
    end
    memory = map(slot -> slot[:, ids], state.slots)
    columns, memory = rule(o, table[:, ids], summed_by_id(ids, grads), memory, steps)
    slots = map((slot, new) -> scatter(slot, ids, new), state.slots, memory)
    return scatter(table, ids, columns), (; steps, slots)
end

"Each column replaced by the sum of all columns with the same id."
function summed_by_id(ids, columns)
    first = first_position(ids)
    return scatter_add(zero(columns), first, columns)[:, first]
end

"""
    polyak(target, source, τ)

Move each array of `target` the fraction `τ` of the way to `source`.

```julia
polyak([0.0], [8.0], 0.25) == [2]  # true
```
"""
function polyak(target, source, τ)
    return map_leaves(target, source) do t, s
        return is_learnt(t) ? like(t, 1 - τ) .* t .+ like(t, τ) .* s : t
    end
end

"The Euclidean norm of all the arrays of a tree together."
global_norm(tree) = sqrt(sum(x -> sum(abs2, x), filter(is_learnt, all_leaves(tree))))

"""
    clip_norm(grads, limit)

Scale a tree of gradients down to a joint norm of at most `limit`, as torch's `clip_grad_norm_`
does.

```julia
isapprox(clip_norm([3.0, 4.0], 1.0), [0.6, 0.8]; atol = 1e-6)  # true
```
"""
function clip_norm(grads, limit)
    norm = global_norm(grads)
    factor = min(limit / (norm + 1.0e-6), 1.0)
    return map_leaves(g -> is_learnt(g) ? like(g, factor) .* g : g, grads)
end
