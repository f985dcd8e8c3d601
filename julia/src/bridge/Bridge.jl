"""
The C interface that Python calls (`interface.jl`), and the programs that it can ask for.

Python names a *recipe* and its options. The recipe traces one of the `Models`, or reads a graph
that `hotloop.fuse` recorded, and Python gets a handle to the planned program. Only addresses cross
after that, so a run copies nothing.
"""
module Bridge

using Random: randn
using TOML: TOML
using ..HotLoop: HotLoop, HotLoopError, apart, differentiate
using ..Corpus: Corpus
using ..Engine: Engine
using ..IR: IR, Program
using ..Models: Models
using ..Tracer: Tracer, ArraySpec, CounterRNG, last_step, rand_index
using ..XLA: XLA

include("specs.jl")
include("embedding.jl")
include("skipgram.jl")
include("sac.jl")
include("graph.jl")
include("losses.jl")
include("profile.jl")
include("xla.jl")
include("interface.jl")

end
