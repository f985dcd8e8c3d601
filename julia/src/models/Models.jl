"""
Losses, optimisers and updates, as plain array code. Each runs on ordinary arrays as it stands.

A batch is a matrix with one column per example. Functions return new values and change nothing.
"""
module Models

using Random: AbstractRNG
using ..IR: erf, sigmoid
using ..Tracer:
    Traced,
    all_leaves,
    check,
    first_position,
    is_static,
    map_leaves,
    scatter,
    scatter_add,
    stop_gradient,
    value_and_gradient,
    when

include("layers.jl")
include("optimisers.jl")
include("embedding.jl")
include("skipgram.jl")
include("sac.jl")
include("replay.jl")

end
