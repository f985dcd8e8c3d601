"""
The native CPU back end. It plans a program once, and then runs it for any number of steps without
allocating.

| Folder | Job |
| --- | --- |
| top | SIMD vectors, vector maths, buffers and views, and the `Instruction` that wraps a kernel |
| `kernels` | The inner loops. They work on raw pointers, and trust the graph's verifier. |
| `planning` | Turns a program into a `Plan`: instructions, their threads and their memory |
| `codegen` | Compiles a hot plan's elementwise loops to machine code |
| `running` | Runs a plan on the calling thread and on a pool of workers |

Planning goes: `patterns` → `fusion` → `lower` → `place` → `parts` → `schedule` → `arena` → `plan`.
"""
module Engine

using ..HotLoop: HotLoopError, apart
using ..IR: IR, Node, Port, Program, Shape, unreshaped

include("machine.jl")
include("simd.jl")
include("math.jl")
include("binary_math.jl")
include("memory.jl")
include("instruction.jl")
include("kernels/copy.jl")
include("kernels/elementwise.jl")
include("kernels/map.jl")
include("kernels/map_builder.jl")
include("kernels/rows.jl")
include("kernels/moments.jl")
include("kernels/pairs.jl")
include("kernels/pack.jl")
include("kernels/transpose.jl")
include("kernels/tiles.jl")
include("kernels/product.jl")
include("kernels/flags.jl")
include("kernels/skipping.jl")
include("kernels/dots.jl")
include("kernels/reduce.jl")
include("kernels/windows.jl")
include("kernels/convolution.jl")
include("kernels/correlation.jl")
include("kernels/pooling.jl")
include("kernels/indexed.jl")
include("kernels/ordered.jl")
include("kernels/verdict.jl")
include("planning/forwarding.jl")
include("planning/patterns.jl")
include("planning/batches.jl")
include("planning/fusion.jl")
include("planning/lower.jl")
include("planning/lower_map.jl")
include("planning/place.jl")
include("planning/heap.jl")
include("planning/parts.jl")
include("planning/timeline.jl")
include("planning/refine.jl")
include("planning/schedule.jl")
include("planning/arena.jl")
include("running/pacing.jl")
include("planning/plan.jl")
include("codegen/llvm.jl")
include("codegen/operations.jl")
include("codegen/loops.jl")
include("codegen/tier.jl")
include("running/sharing.jl")
include("running/pool.jl")
include("running/run.jl")
include("running/loop.jl")
include("running/profile.jl")

end
