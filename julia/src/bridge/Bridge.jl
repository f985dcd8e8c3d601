"The C interface that Python calls, and the programs that it can ask for."
module Bridge

using Random: randn
using TOML: TOML
using ..HotLoop: HotLoop, HotLoopError, differentiate
using ..Corpus: Corpus
using ..Engine: Engine
using ..IR: IR, Program
using ..Models: Models
using ..Tracer: Tracer, ArraySpec, CounterRNG, last_step, rand_index
using ..XLA: XLA

include("embedding.jl")
include("skipgram.jl")
include("sac.jl")
include("graph.jl")
include("graph_optimisers.jl")
include("profile.jl")
include("xla.jl")
include("interface.jl")

end
