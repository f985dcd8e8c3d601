"""
The definition of every operation: its shape rule, its reference in plain Julia, its StableHLO, its
lowering for the native engine, and the examples that its tests are generated from.

Each `define` adds one [`IR.Operation`](@ref) to `IR.OPERATIONS`. The verifier, the passes, the
printer, the engine and the reader of Python's graphs all work from that table, so an operation
needs no code anywhere else. CONTRIBUTING.md walks through adding one.
"""
module Operations

using ..HotLoop: HotLoopError
using ..IR: IR, @require, ArrayType, Node, Shape
using ..IR: add, apply, array_type, at_least, at_rank, common_type, constant, define, draft
# For StableHLO.
using ..IR: Printer, Tensor, backwards, emit, fresh, names_of, ranked, reshaped, row_major, scalar
using ..IR: tensor_type, types_of
# For lowering.
using ..Engine: Engine, Lowering, View
using ..Engine: computed!, copied!, dense_view_of, emit!, emit_copy!, temporary, view_of
using ..Models: Models
using ..Tracer: Tracer

"For a reference: `x` with axes of size 1 added up to `rank`."
function with_rank(@nospecialize(x::Array), rank::Int)::Array
    return reshape(x, at_rank(collect(Int, size(x)), rank)...)
end

"For a shape rule: refuse `axes` that no array has."
function check_axes(node::Node, axes::Vector{Int})::Nothing
    @require node all(in(1:IR.MAX_RANK), axes) && allunique(axes) "can't work along the axes $axes"
    return nothing
end

"The shape rule of an operation whose result is like its first argument."
like_argument(node::Node)::ArrayType = (common_type(node), node.args[1].dims)

include("sources.jl")
include("elementwise.jl")
include("layout.jl")
include("windows.jl")
include("product.jl")
include("reductions.jl")
include("indexed.jl")
include("ordered.jl")
include("softmax.jl")
include("convolution.jl")
include("pooling.jl")
include("control.jl")
include("gradient.jl")
include("random.jl")
include("optimisers.jl")
include("fused.jl")

end
