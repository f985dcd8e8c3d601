# Indexing. Every index but `:` is an operand, even an ordinary integer, so that reading row 3 and
# reading row 7 have one recipe. A lone read at constants becomes a slice, and the rest gathers.

"How one axis is indexed: by `:`, by a range whose start is an operand, or by an operand of ids."
struct AxisIndex
    form::Symbol
    count::Int
    step::Int
end

"The recipe of a read from an array of size `dims`, whose result has size `result`."
struct Indexer
    dims::Shape
    axes::Vector{AxisIndex}
    result::Shape
end

"The columns of `x` at `ids`, once `axis` has been moved to the end."
function take(x::Node, axis::Int, ids::Node)::Node
    rank = max(axis, length(x.dims))
    order = Int[filter(!=(axis), 1:rank); axis]
    others = Int[size(x, other) for other in order[1:(end - 1)]]
    table = IR.reshape_to(IR.permute(x, order), [prod(others), size(x, axis)])
    return IR.permute(
        IR.reshape_to(IR.gather(table, ids), Int[others; length(ids)]),
        invperm(order),
    )
end

"""
The elements of `x` at `ids` along some axes, read one by one. The table is never rearranged, so a
gradient goes straight to its place, even where the table is part of a longer vector.
"""
function take_elements(x::Node, ids::Vector{Pair{Int, Node}})::Node
    given, whole, start = Dict{Int, Node}(ids), IR.unreshaped(x), 0
    if whole.op === :slice && length(whole.args[1].dims) == 1 && IR.window_step(whole, 1) == 1
        whole, start = whole.args[1], IR.window_start(whole, 1)
    end
    places, stride = IR.constant(x.graph, Int64, start), 1
    for axis in 1:max(length(x.dims), maximum(keys(given)))
        along = get(() -> IR.iota(x.graph, [size(x, axis)]), given, axis)
        along = IR.reshape_to(along, Int[ones(Int, axis - 1); length(along)])
        places = IR.apply(:add, places, IR.apply(:multiply, along, stride))
        stride *= size(x, axis)
    end
    table = IR.reshape_to(whole, [1, length(whole)])
    return IR.gather(table, IR.reshape_to(places, [length(places)]))
end

function built(indexer::Indexer, nodes::Vector{Node}, instances::Int)::Node
    x, ids, next = IR.reshape_to(nodes[1], indexer.dims), Pair{Int, Node}[], 1
    for (axis, (; form, count, step)) in enumerate(indexer.axes)
        form === :all && continue
        index = nodes[next += 1]
        if index.op === :constant && 0 <= index.value::Int < size(x, axis)
            x = IR.slice(x, axis, index.value, count, step)
        elseif form === :range
            offsets = IR.apply(:multiply, IR.iota(x.graph, [count]), step)
            push!(ids, axis => IR.apply(:add, index, offsets))
        else
            push!(ids, axis => IR.reshape_to(index, [count]))
        end
    end
    isempty(ids) && return IR.reshape_to(x, indexer.result)
    axis, along = ids[1]
    # A few rows of a large table are not worth transposing it for.
    is_sparse = axis < length(x.dims) && x.op !== :permute
    is_sparse &= 2length(along) * instances < size(x, axis)
    picked = length(ids) > 1 || is_sparse ? take_elements(x, ids) : take(x, axis, along)
    return IR.reshape_to(picked, indexer.result)
end

"Traced ids as ids from 0, with a check that stops the step if one is out of range."
function checked_ids!(t::Trace, @nospecialize(ids), count::Int)::Id
    id = whole_id(t, ids)
    if !(type_of(t, id) in IR.INTEGERS)
        reason = type_of(t, id) === Bool ?
            "its result's size would vary. Use `ifelse.`" :
            "ids are integers"
        throw(HotLoopError("A traced $(type_of(t, id)) can't be an index: $reason."))
    end
    from_zero = record!(t, :from_zero, NONE, (id,)) do (x,)
        return IR.apply(:subtract, IR.convert_to(x, Int64), 1)
    end
    flag = record!(t, :in_range, [count], (from_zero,)) do (x,)
        above = IR.apply(:less_equal, IR.constant(x.graph, Int64, 0), x)
        return all_of(IR.apply(:and, above, IR.apply(:less, x, count)))
    end
    check!(t, flag, get!(() -> "an index is outside 1:$count", t.index_messages, count))
    return from_zero
end

"Describe one index, add its operand to `operands`, and add its axes to `result`."
function axis_index!(
    t::Trace,
    operands::Vector{Id},
    result::Shape,
    @nospecialize(index),
    count::Int,
)
    if index isa Colon
        push!(result, count)
        return AxisIndex(:all, count, 1)
    elseif index isa Int
        1 <= index <= count || throw(BoundsError(1:count, index))
        push!(operands, push_number!(t, index - 1))
        return AxisIndex(:range, 1, 1)
    elseif index isa Union{Traced, AbstractArray{<:TracedNumber}}
        push!(operands, checked_ids!(t, index, count))
        index isa AbstractArray && append!(result, shape(index))
        return AxisIndex(:ids, length(index)::Int, 1)
    end
    checkbounds(1:count, index)
    eltype(index) === Bool && (index = findall(vec(index)))
    isempty(index) && throw(HotLoopError("Empty arrays can't be traced."))
    append!(result, shape(index))
    is_range = index isa Union{Integer, AbstractRange} && (length(index) == 1 || step(index) != 0)
    push!(operands, id_of(t, is_range ? Int(first(index)) - 1 : Array{Int}(index) .- 1))
    stride = is_range && length(index) > 1 ? Int(step(index)) : 1
    return AxisIndex(is_range ? :range : :ids, length(index), stride)
end

"The entry `id`, an array of size `dims`, at `indices`."
function index_into(t::Trace, id::Id, dims::Shape, indices::Vector{Any})
    any(spans_axes, indices) && ((dims, indices) = by_single_axes(dims, indices))
    if length(indices) == 1
        dims = [prod(dims)]
    elseif any(axis -> dims[axis] > 1, (length(indices) + 1):length(dims))
        throw(DimensionMismatch("$(length(indices)) indices for an array of size $(Tuple(dims))"))
    end
    operands, result, axes, settings = Id[id], Int[], AxisIndex[], Int[length(indices)]
    for (axis, index) in enumerate(indices)
        count = IR.extent(dims, axis)
        (; form, step) = last(push!(axes, axis_index!(t, operands, result, index, count)))
        push!(push!(push!(settings, count), objectid(form) % Int), step)
        push!(settings, axes[end].count)
    end
    indexer = Indexer(dims, axes, result)
    return value_at(
        t,
        record!(indexer, t, :index, append!(settings, result), operands),
        length(result),
    )
end

Base.@nospecializeinfer function Base.getindex(
    @nospecialize(x::TracedArray),
    @nospecialize(indices...),
)
    t = current_trace()
    return index_into(t, id_of(t, x)::Id, shape(x), Any[indices...])
end

# An element, a row or a column is read so often that its recipe is found without describing it.

"The recipe of a read of one position along some axes, and of all along those that are `whole`."
struct Picker
    whole::Vector{Int}
end

function built((; whole)::Picker, nodes::Vector{Node}, instances::Int)::Node
    dims = length(whole) == 1 ? [length(nodes[1])] : IR.at_rank(nodes[1].dims, 2)
    axes = AxisIndex[AxisIndex(all == 1 ? :all : :range, 1, 1) for all in whole]
    return built(Indexer(dims, axes, dims[whole .== 1]), nodes, instances)
end

const LINEAR, ELEMENT, ROW, COLUMN = Picker([0]), Picker([0, 0]), Picker([0, 1]), Picker([1, 0])

const Position = Union{Int, TracedInteger{Int32}, TracedInteger{Int64}}

position!(t::Trace, i::TracedInteger, count::Int)::Id = checked_ids!(t, i, count)
function position!(t::Trace, i::Int, count::Int)::Id
    return 1 <= i <= count ? push_number!(t, i - 1) : throw(BoundsError(1:count, i))
end

function pick!(t::Trace, picker::Picker, x::TracedArray, positions::Vararg{Id, N})::Id where {N}
    return record!(picker, t, :pick, picker.whole, (id_of(t, x), positions...))
end

function Base.getindex(x::TracedArray{T}, i::Position) where {T}
    t = current_trace()
    return number_type(T)(t, pick!(t, LINEAR, x, position!(t, i, length(x))))
end

function Base.getindex(x::TracedArray{T, 2}, i::Position, j::Position) where {T}
    t, (rows, columns) = current_trace(), size(x)
    return number_type(T)(t, pick!(t, ELEMENT, x, position!(t, i, rows), position!(t, j, columns)))
end

function Base.getindex(x::TracedArray{T, 2, E}, i::Position, ::Colon) where {T, E}
    t, (rows, columns) = current_trace(), size(x)
    return TracedArray{T, 1, E}(t, pick!(t, ROW, x, position!(t, i, rows)), (columns,))
end

function Base.getindex(x::TracedArray{T, 2, E}, ::Colon, j::Position) where {T, E}
    t, (rows, columns) = current_trace(), size(x)
    return TracedArray{T, 1, E}(t, pick!(t, COLUMN, x, position!(t, j, columns)), (rows,))
end

Base.view(x::TracedArray, indices::Vararg{Any, N}) where {N} = x[indices...]
Base.collect(x::TracedArray{T}) where {T} = number_type(T)[x[i] for i in LinearIndices(x)]
