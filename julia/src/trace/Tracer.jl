"""
Runs plain Julia array code on symbolic arrays, and records a `Program`.

The few functions that it adds to Julia (`check`, `when`, `scatter_add`, …) work on ordinary arrays
too, so code that uses them runs with or without it.

| Files | Job |
| --- | --- |
| `values`, `tree`, `record` | Traced numbers and arrays, trees of them, and recording one step |
| `numbers`, `broadcast`, `arrays`, `indexing`, `reductions` | Base's functions on traced values |
| `convolution` | Convolution and pooling |
| `random`, `control`, `loop`, `gradient` | Random draws, checks and branches, loops, gradients |
"""
module Tracer

using LinearAlgebra: LinearAlgebra
using Random: Random, AbstractRNG
using ..HotLoop: CheckError, HotLoopError
using ..IR: IR, Node, Port, Program, Shape

# Tracing runs once per program, so inferring it deeply would cost more time than it saves.
Base.Experimental.@max_methods 1

include("values.jl")
include("numbers.jl")
include("broadcast.jl")
include("arrays.jl")
include("indexing.jl")
include("reductions.jl")
include("convolution.jl")
include("random.jl")
include("tree.jl")
include("control.jl")
include("loop.jl")
include("gradient.jl")
include("record.jl")

end
