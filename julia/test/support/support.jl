# What the tests of several topics share.

# The verifier runs after every pass.
ENV["HOTLOOP_VERIFY"] = "1"

include("compare.jl")
include("differences.jl")
include("examples.jl")
include("operations.jl")
include("random_graph.jl")
include("random_loop.jl")
