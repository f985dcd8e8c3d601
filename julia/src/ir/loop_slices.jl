# Dividing a loop by its batch. Iterations must run in turn, so threads can share a loop only if its
# body treats each column of a batch by itself. The batch is each array's last axis, so a slice of
# it is one of several equal runs of the array's memory.

"""
A loop's body for one of `count` equal slices of the batch. Its parameter `i` stands for the loop's
argument `sources[i]`: for a slice of it if `is_sliced[i]`, and otherwise for all of it.
"""
struct SlicedBody
    body::Body
    count::Int
    sources::Vector{Int}
    is_sliced::Vector{Bool}
end

"Operations whose attributes are the only axes along which they combine elements."
const ALONG_AXES = (:sum, :prod, :maximum, :minimum, :softmax, :log_softmax, :concatenate)

"Whether each slice of `node` along its last axis needs only the same slice of argument `index`."
function keeps_slices(node::Node, index::Int)::Bool
    arg, axis = node.args[index], length(node.dims)
    node.op === :reshape && return true
    node.op === :gather && return index == 2 && axis == 2
    length(arg.dims) == axis && arg.dims[axis] == node.dims[axis] || return false
    node.op === :matmul && return axis == 3 || (axis == 2 && index == 2)
    node.op === :permute && return length(node.attrs) < axis
    node.op in (:slice, :pad) && return window_step(node, axis) == 1
    node.op in ALONG_AXES && return !(axis in node.attrs)
    return node.op === :broadcast || operation(node).elementwise
end

"Whether each slice of `node` needs all of argument `index`, whatever its size."
function shares_argument(node::Node, index::Int)::Bool
    node.op in (:matmul, :gather) && return index == 1 && length(node.dims) == 2
    broadcasts = node.op === :broadcast || operation(node).elementwise
    return broadcasts && length(node.args[index].dims) < length(node.dims)
end

"The body for one of `count` slices, or `nothing` if it mixes the batch's columns."
function sliced_body(loop::Loop, count::Int)::Union{SlicedBody, Nothing}
    (; parameters, results), graph = loop.body, Graph()
    # A slice keeps two columns or more, and so its rank.
    divides(x::Node)::Bool = !isempty(x.dims) && x.dims[end] % count == 0 && x.dims[end] > count
    narrowed(x::Node)::Shape = Int[x.dims[1:(end - 1)]; x.dims[end] ÷ count]
    slices, wholes, varying = Dict{Node, Node}(), Dict{Node, Node}(), loop.carried + loop.sequences
    for (i, x) in enumerate(parameters)
        divides(x) && (slices[x] = input(graph, x.type, narrowed(x)))
        i > varying && (wholes[x] = input(graph, x.type, x.dims))
    end
    for node in reachable(results)
        node.op === :input && continue
        if all(arg -> haskey(wholes, arg), node.args)
            wholes[node] = rebuild(graph, node, Node[wholes[arg] for arg in node.args])
        end
        divides(node) && !isempty(node.args) || continue
        args = Node[]
        for (i, arg) in enumerate(node.args)
            found = keeps_slices(node, i) ? get(slices, arg, nothing) :
                shares_argument(node, i) ? get(wholes, arg, nothing) : nothing
            found === nothing || push!(args, found)
        end
        length(args) == length(node.args) || continue
        (; op, type, attrs) = node
        slices[node] = make(draft(op, args; graph, type, dims = narrowed(node), attrs))
    end
    all(x -> haskey(slices, x), Node[results; parameters[1:varying]]) || return nothing
    new_results = Node[slices[y] for y in results]
    used = Set{Node}(reachable(new_results))
    sliced = SlicedBody(Body(Node[], new_results), count, Int[], Bool[])
    for (i, x) in enumerate(parameters), copies in (slices, wholes)
        haskey(copies, x) && (i <= varying || copies[x] in used) || continue
        push!(sliced.body.parameters, copies[x])
        push!(sliced.sources, i)
        push!(sliced.is_sliced, copies === slices)
    end
    return sliced
end

"Slices are halved until they have at most this many columns, which a product takes unpacked."
const WIDEST_SLICE = 24

"The fewest elements that an iteration computes for a slice. Fewer would cost mostly their calls."
const LEAST_SLICE_WORK = 2048

"""
The body for a slice of the batch if that is possible and pays, and otherwise the whole body. The
choice depends on shapes alone, so that results don't depend on the number of threads.
"""
function sliced_body(loop::Loop)::SlicedBody
    (; parameters, results) = loop.body
    nodes = dependents(results, parameters[1:(loop.carried + loop.sequences)])
    batch = foldl(gcd, Int[size(x, max(1, length(x.dims))) for x in nodes]; init = 0)
    work, count = sum(length, nodes; init = 0), 1
    while count == 1 || (batch ÷ count > WIDEST_SLICE && count < 32)
        factor = findfirst(n -> n > 1 && batch ÷ count % n == 0, 1:7)
        factor !== nothing && batch >= 4count * factor || break
        work >= LEAST_SLICE_WORK * count * factor || break
        count *= factor
    end
    sliced = count > 1 ? sliced_body(loop, count) : nothing
    sliced === nothing || return sliced
    return SlicedBody(loop.body, 1, collect(eachindex(parameters)), fill(false, length(parameters)))
end
