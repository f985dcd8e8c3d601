"""
Compiles a whole training step, with gradients by Enzyme, and runs thousands of them in one call.

    plain array code ─► Tracer ─► IR ─► Enzyme ─► IR ─► Engine

Start with [`compile`](@ref), [`compile_loop`](@ref) and [`gradient`](@ref).
"""
module HotLoop

using SHA: sha256

"""
    apart(f, args...; options...)

Call `f` so that Julia compiles it when it is first called, and not along with the caller. That
keeps what few programs need out of the first start. A workload must then name `f` itself.
"""
const apart = Base.invokelatest

include("errors.jl")
include("ir/IR.jl")
using .IR: Node, Program, erf, sigmoid

include("enzyme/toolchain.jl")
include("enzyme/child.jl")
include("enzyme/cache.jl")
include("enzyme/differentiate.jl")

include("trace/Tracer.jl")
using .Tracer:
    CounterRNG,
    batched_product,
    check,
    convolution,
    counted_loop,
    first_position,
    gradient,
    last_step,
    leaves,
    logsoftmax,
    map_tree,
    max_pool,
    mean_pool,
    rand_index,
    scan,
    scatter,
    scatter_add,
    softmax,
    stop_gradient,
    value_and_gradient,
    when

include("models/Models.jl")
using .Models:
    Adagrad,
    Adam,
    Penalised,
    RMSprop,
    SACConfig,
    SGD,
    actor_loss,
    clip_norm,
    critic_loss,
    dense,
    dropout,
    elu,
    embedding_loss,
    embedding_update,
    gelu,
    layer_norm,
    optimise,
    optimise_columns,
    optimiser_state,
    polyak,
    relu,
    replay_batch,
    sac_gradients,
    sac_settings,
    sac_state,
    sac_update,
    sample_action,
    silu,
    soft_target,
    softplus,
    temperature_loss

include("engine/Engine.jl")
include("operations/Operations.jl")
include("xla/XLA.jl")
include("reactant/run.jl")
include("reactant/load.jl")
include("compile.jl")
include("eager.jl")
include("corpus/Corpus.jl")
include("bridge/Bridge.jl")
include("precompile_graphs.jl")
include("precompile_tracing.jl")
include("precompile.jl")

export compile, compile_loop, run!, stablehlo, CheckError, HotLoopError
export AutoHotLoop
export gradient, value_and_gradient, stop_gradient, check, when, last_step, scan
export CounterRNG,
    rand_index,
    scatter,
    scatter_add,
    first_position,
    batched_product,
    map_tree,
    leaves
export SGD, Adagrad, Adam, RMSprop, Penalised
export optimiser_state, optimise, optimise_columns, polyak, clip_norm
export relu, elu, silu, gelu, sigmoid, softplus, erf, dense, layer_norm, dropout
export embedding_loss, embedding_update
export SACConfig, sac_settings, sac_state, sac_update, sac_gradients, replay_batch
export sample_action, soft_target, critic_loss, actor_loss, temperature_loss

end
