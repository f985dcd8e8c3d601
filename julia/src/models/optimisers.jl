# An optimiser is `slots`, which makes its memory for one array, and `rule`, which takes one step.
# Settings may be traced, so that they change without compiling.

abstract type Optimiser end

"""
    SGD(lr)

Plain gradient descent.
"""
struct SGD <: Optimiser
    lr::Real
end

slots(::SGD, x) = (;)
rule(o::SGD, x, g, slots, t) = x .- like(x, o.lr) .* g, slots

"""
    Adagrad(lr; ϵ = 1e-10)

Duchi et al. 2011, JMLR 12, with torch's defaults.
"""
struct Adagrad <: Optimiser
    lr::Real
    ϵ::Real
end

Adagrad(lr::Real; ϵ::Real = 1.0e-10) = Adagrad(lr, ϵ)

slots(::Adagrad, x) = (; squares = zero(x))

function rule(o::Adagrad, x, g, slots, t)
    squares = slots.squares .+ g.^2
    return x .- like(x, o.lr) .* g ./ (sqrt.(squares) .+ like(x, o.ϵ)), (; squares)
end

"""
    Adam(lr; β1 = 0.9, β2 = 0.999, ϵ = 1e-8, weight_decay = 0)

Kingma and Ba 2014, arXiv:1412.6980. Weight decay is decoupled, as in AdamW (arXiv:1711.05101).
"""
struct Adam <: Optimiser
    lr::Real
    β1::Real
    β2::Real
    ϵ::Real
    "What each step multiplies the weights by."
    shrink::Real
end

function Adam(lr::Real; β1::Real = 0.9, β2::Real = 0.999, ϵ::Real = 1.0e-8, weight_decay::Real = 0)
    return Adam(lr, float(β1), float(β2), ϵ, weight_decay === 0 ? 1 : 1 - lr * weight_decay)
end

slots(::Adam, x) = (; m = zero(x), v = zero(x))

function rule(o::Adam, x, g, slots, t)
    m = like(x, o.β1) .* slots.m .+ like(x, 1 - o.β1) .* g
    v = like(x, o.β2) .* slots.v .+ like(x, 1 - o.β2) .* g.^2
    # Both bias corrections are moved onto the scalars.
    correction = sqrt(1 - o.β2^t)
    size, ϵ = like(x, o.lr * correction / (1 - o.β1^t)), like(x, o.ϵ * correction)
    return like(x, o.shrink) .* x .- size .* m ./ (sqrt.(v) .+ ϵ), (; m, v)
end

"""
    optimiser_state(optimiser, params)

The state that [`optimise`](@ref) starts from: a step count, and the memory for each array.
"""
optimiser_state(o::Optimiser, params) = (; steps = fill(0), slots = map_tree(
    x -> slots(o, x),
    params,
))

"""
    optimise(optimiser, params, grads, state) -> (params, state)

One step on an array, or on a tree of them.
"""
function optimise(o::Optimiser, params, grads, state)
    steps = state.steps .+ 1
    stepped = map_tree((x, g, slots) -> rule(o, x, g, slots, steps), params, grads, state.slots)
    part(i) = map_tree((_, pair) -> pair[i], params, stepped)
    return part(1), (; steps, slots = part(2))
end

"""
    optimise_columns(optimiser, table, ids, grads, state) -> (table, state)

One step on columns `ids` of a table, given a gradient column for each id. Gradients of a repeated
id add up. Other columns and their memory stay as they are, as with torch's `SparseAdam`.
"""
function optimise_columns(o::Optimiser, table, ids, grads, state)
    steps = state.steps .+ 1
    memory = map(slot -> slot[:, ids], state.slots)
    columns, memory = rule(o, table[:, ids], summed_by_id(ids, grads), memory, steps)
    slots = map((slot, new) -> scatter(slot, ids, new), state.slots, memory)
    return scatter(table, ids, columns), (; steps, slots)
end

# SGD's step is linear in the gradient and ignores the weights, so repeated ids need no merging.
function optimise_columns(o::SGD, table, ids, grads, state)
    steps = state.steps .+ 1
    change, slots = rule(o, like(grads, 0), grads, state.slots, steps)
    return scatter_add(table, ids, change), (; steps, slots)
end

"Each column replaced by the sum of all columns with the same id."
function summed_by_id(ids, columns)
    first = first_position(ids)
    return scatter_add(zero(columns), first, columns)[:, first]
end

"""
    polyak(target, source, τ)

Move each array of `target` the fraction `τ` of the way to `source`.
"""
polyak(target, source, τ) = map_tree(
    (t, s) -> like(t, 1 - τ) .* t .+ like(t, τ) .* s,
    target,
    source,
)

"The Euclidean norm of all the arrays of a tree together."
global_norm(tree) = sqrt(sum(x -> sum(abs2, x), leaves(tree)))

"""
    clip_norm(grads, limit)

Scale a tree of gradients down to a joint norm of at most `limit`, as torch's `clip_grad_norm_` does.
"""
function clip_norm(grads, limit)
    norm = global_norm(grads)
    factor = min(limit / (norm + 1.0e-6), 1.0)
    return map_tree(g -> like(g, factor) .* g, grads)
end
