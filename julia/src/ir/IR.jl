"""
The intermediate representation: the graph that every front end builds and every back end reads.

Shapes are column-major and never end in 1, so a vector is also a one-column matrix. Ids count
from 0. Elementwise operations broadcast their arguments as Julia's do.

This module has the data structures and the passes. What each operation means is one record in
`OPERATIONS`, which the `Operations` module fills.

| Files | Job |
| --- | --- |
| `node`, `operation`, `scalars`, `program` | Nodes, the record of an operation, and programs |
| `elementwise`, `layout`, `algebra`, `loop` | Constructors, which simplify as they build |
| `rewrite`, `verify`, `interpret` | Passes, the verifier, and the reference interpreter |
| `loop_motion`, `loop_slices` | Move products out of loops, and divide a loop by its batch |
| `batch` | Makes one operation of many that are alike |
| `fingerprint` | Tells whether one plan can serve two programs |
| `gradient` | Extracts the function that Enzyme differentiates |
| `print`, `branches`, `norms`, `twins`, `atomic` | Graphs to StableHLO |
| `parse`, `parse_loop`, `parse_convolution` | Enzyme's StableHLO to graphs |
"""
module IR

using ..HotLoop: HotLoopError

include("node.jl")
include("scalars.jl")
include("operation.jl")
include("program.jl")
include("elementwise.jl")
include("layout.jl")
include("algebra.jl")
include("loop.jl")
include("rewrite.jl")
include("loop_motion.jl")
include("loop_slices.jl")
include("verify.jl")
include("interpret.jl")
include("gradient.jl")
include("batch.jl")
include("fingerprint.jl")
include("print.jl")
include("branches.jl")
include("norms.jl")
include("twins.jl")
include("atomic.jl")
include("parse.jl")
include("parse_loop.jl")
include("parse_convolution.jl")

end
