# What the loop carries. On a GPU each array that a step writes costs a kernel, however short it is,
# so short ones are carried end to end in one array, which one kernel writes.

"XLA copies a bundle of states on each step. For an array this long, that takes less than a launch."
const LONGEST_BUNDLED = 2^17

"The positions of ports that the loop carries in one array. They have one role and element type."
const Bundle = Vector{Int}

"A table that is scattered into stays single, to be updated in place."
function may_bundle(port::Port)::Bool
    is_scattered = IR.unreshaped(port.update).op in (:scatter, :scatter_add)
    return !is_scattered && length(port.node) <= LONGEST_BUNDLED
end

"The bundles of all results. Unless `joins`, each has one port."
function bundles_of(ports::Vector{Port}, joins::Bool)::Vector{Bundle}
    bundles, open = Bundle[], Dict{Tuple{Symbol, DataType}, Bundle}()
    new_bundle() = last(push!(bundles, Int[]))
    for (i, port) in enumerate(ports)
        is_result(port) || continue
        key = (port.role, port.node.type)
        push!(joins && may_bundle(port) ? get!(new_bundle, open, key) : new_bundle(), i)
    end
    return bundles
end

"The size of a port's array on the device, with room for `capacity` steps if it is per step."
function device_dims(port::Port, capacity::Int)::Shape
    return IR.is_per_step(port) ? Int[port.dims; capacity] : port.dims
end

"""
The size of one step's share of a bundle. A step computes with trailing axes of size 1 dropped, and
XLA would not update a single state in place if the loop carried it in any other shape.
"""
function bundle_dims(members::Vector{Port})::Shape
    length(members) > 1 && return [sum(port -> length(port.node), members)]
    return members[1].role === :output ? members[1].dims : IR.trimmed(members[1].dims)
end

"One step's `values` of a bundle's `members`, as one array."
function join!(lines::Lines, members::Vector{Port}, values::Vector{Tensor})::Tensor
    length(members) == 1 && return reshape!(lines, values[1], bundle_dims(members))
    return concatenate!(lines, values)
end

"The array of each of a bundle's `members`, with an axis of `capacity` steps if it has one."
function split!(lines::Lines, members::Vector{Port}, bundle::Tensor)::Vector{Tensor}
    length(members) == 1 && return [bundle]
    stops = cumsum(Int[length(port.node) for port in members])
    return Tensor[
        rows!(lines, bundle, stop - length(port.node), stop) for (port, stop) in zip(members, stops)
    ]
end
