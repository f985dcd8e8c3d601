"""
The graph that every front end builds and every back end reads, and its StableHLO form.

Shapes are column-major and never end in 1, so a vector is also a one-column matrix. Ids count
from 0. Elementwise operations broadcast their arguments as Julia's do.
"""
module IR

using ..HotLoop: HotLoopError

include("node.jl")
include("operations.jl")
include("elementwise.jl")
include("layout.jl")
include("algebra.jl")
include("rewrite.jl")
include("gradient.jl")
include("program.jl")
include("print.jl")
include("first_position.jl")
include("branches.jl")
include("norms.jl")
include("atomic.jl")
include("ordered.jl")
include("parse.jl")

end
