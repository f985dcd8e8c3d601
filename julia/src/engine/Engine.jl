"""
The native CPU back end. It plans a program once, and then runs it for any number of steps without
allocating.

Planning goes: `patterns` → `fusion` → `lower` → `place` → `schedule` → `arena` → `plan`.
"""
module Engine

using ..HotLoop: HotLoopError
using ..IR: IR, Node, Port, Program, Shape

include("machine.jl")
include("simd.jl")
include("math.jl")
include("memory.jl")
include("instruction.jl")
include("kernels/copy.jl")
include("kernels/elementwise.jl")
include("kernels/map.jl")
include("kernels/tiles.jl")
include("kernels/product.jl")
include("kernels/reduce.jl")
include("kernels/indexed.jl")
include("kernels/ordered.jl")
include("kernels/verdict.jl")
include("patterns.jl")
include("fusion.jl")
include("lower.jl")
include("place.jl")
include("schedule.jl")
include("arena.jl")
include("plan.jl")
include("pool.jl")
include("run.jl")

end
