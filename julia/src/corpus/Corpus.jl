"""
From text to the steps of skip-gram training. All memory is the caller's and nothing here allocates,
so any number of threads may work at once. Ids count from 0, and a negative one ends a line.

`pyservice/hotloop/_words/_native.py` declares the same structures.
"""
module Corpus

using ..IR: mix

const LINE_END = Int32(-1)

include("lexicon.jl")
include("noise.jl")
include("windows.jl")
include("blocks.jl")

end
