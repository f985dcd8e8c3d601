"""
Runs plain Julia array code on symbolic arrays, and records a `Program`.

The few functions that it adds to Julia (`check`, `when`, `scatter_add`, …) work on ordinary arrays
too, so code that uses them runs with or without it.

| Files | Job |
| --- | --- |
| `values`, `tree`, `record` | Traced numbers and arrays, trees of them, and recording one step |
| `tape` | The list of what has been done to traced values |
| `lower`, `groups`, `chains`, `recurrences` | From the tape to the graph, re-rolling loops |
| `numbers`, `broadcast`, `arrays`, `reductions`, `ordering` | Base's functions on traced values |
| `indexing`, `cartesian`, `tables`, `scatter` | Reading and writing by index |
| `linear_algebra`, `statistics`, `convolution` | LinearAlgebra, Statistics, and layers for images |
| `random`, `control`, `loop`, `gradient` | Random draws, checks and branches, loops, gradients |
| `effects` | Finds the functions that a broadcast must call on each element |
| `explain` | Errors that name the user's line |
"""
module Tracer

using LinearAlgebra: LinearAlgebra
using Random: Random, AbstractRNG
using Statistics: Statistics
using ..HotLoop: CheckError, HotLoopError
using ..IR: IR, Node, Port, Program, Shape, Words

# Tracing runs once per program, so inferring it deeply would cost more time than it saves.
Base.Experimental.@max_methods 1

include("tape.jl")
include("chains.jl")
include("groups.jl")
include("recurrences.jl")
include("lower.jl")
include("values.jl")
include("numbers.jl")
include("broadcast.jl")
include("arrays.jl")
include("cartesian.jl")
include("indexing.jl")
include("tables.jl")
include("scatter.jl")
include("reductions.jl")
include("linear_algebra.jl")
include("ordering.jl")
include("statistics.jl")
include("convolution.jl")
include("random.jl")
include("tree.jl")
include("effects.jl")
include("control.jl")
include("loop.jl")
include("gradient.jl")
include("explain.jl")
include("record.jl")

end
