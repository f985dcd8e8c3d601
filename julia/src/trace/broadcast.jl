# Broadcasting. The function is called once, on traced numbers that stand for all the elements. One
# that needs more, such as to index by its argument or to keep a total, is then called on each
# element in turn.

struct TracedStyle <: Broadcast.BroadcastStyle end

Broadcast.BroadcastStyle(::Type{<:TracedArray}) = TracedStyle()
Broadcast.BroadcastStyle(::Type{<:TracedNumber}) = TracedStyle()
Broadcast.BroadcastStyle(style::TracedStyle, ::Broadcast.AbstractArrayStyle) = style
Broadcast.BroadcastStyle(style::TracedStyle, ::Broadcast.Style{Tuple}) = style

holds_numbers(x::AbstractArray{<:Real})::Bool = true
holds_numbers(@nospecialize(x::AbstractArray))::Bool = all(y -> y isa Real, x)

"`f` on numbers that stand for all the elements, or `nothing` if that won't do."
function broadcast_at_once(t::Trace, @nospecialize(f), args::Vector{Any})
    elements, dims = Any[], Int[]
    for arg in args
        if arg isa Tuple && length(arg) > 1 || arg isa AbstractArray && !holds_numbers(arg)
            return nothing
        elseif arg isa AbstractArray && ndims(arg)::Int > 0
            id = id_of(t, arg)::Id
            broadcast_shape!(dims, dims_of(t, id), ndims(arg)::Int)
            push!(elements, value_at(t, id, 0))
        else
            push!(elements, arg isa Number ? arg : first(arg))
        end
    end
    isempty(dims) && return any(x -> x isa Tuple, args) ? nothing : Some(f(elements...))
    typeof(f) in t.one_by_one && return nothing
    foreach(x -> x isa TracedNumber && whole_id(t, x), args)
    # What a closure has captured may stand for all the elements of an enclosing broadcast.
    :broadcast in t.scopes && !Base.issingletontype(typeof(f)) && throw(NeedsElements())
    checks = length(t.checks)
    before = snapshot_of(Any[f, (x for x in args if x isa Base.RefValue)...])
    result = try
        within(Call(f, elements), :broadcast)
    catch error
        error isa NeedsElements ? nothing : rethrow()
    end
    if undo!(before) || !(result isa Real)
        resize!(t.checks, checks)
        push!(t.one_by_one, typeof(f))
        return nothing
    end
    return Some(value_at(t, spread!(t, id_of(t, result)::Id, dims), length(dims)))
end

"Widen `dims` to take in an array with `rank` axes, of size `other`."
function broadcast_shape!(dims::Shape, other::Shape, rank::Int)::Nothing
    while length(dims) < rank
        push!(dims, 1)
    end
    if any(axis -> other[axis] != 1 != dims[axis] != other[axis], eachindex(other))
        sizes = "$(Tuple(dims)) and $(Tuple(other))"
        throw(DimensionMismatch("arrays of sizes $sizes do not broadcast together"))
    end
    foreach(axis -> dims[axis] = max(dims[axis], other[axis]), eachindex(other))
    return nothing
end

function spread!(t::Trace, id::Id, dims::Shape)::Id
    kind_number(t, type_of(t, id), dims) == t.entries[id].kind && return id
    return record!(nodes -> IR.broadcast_to(nodes[1], dims), t, :broadcast, dims, (id,))
end

"An ordinary array of traced numbers as a traced array. Anything else is left as it is."
function stacked_numbers(@nospecialize(x))
    return x isa AbstractArray && !isempty(x) && holds_numbers(x) ? as_traced(x) : x
end

"An ordinary dotted expression among `args`. One such as `rand.()` runs for each of all elements."
function evaluated(@nospecialize(lazy), @nospecialize(args::Tuple))
    before = snapshot_of(Any[lazy])
    value = Broadcast.materialize(lazy)
    undo!(before) || return value
    everywhere = falses(map(length, Broadcast.combine_axes(args...)))
    return Broadcast.materialize(Broadcast.broadcasted((x, _) -> x, lazy, everywhere))
end

# Recorded at once: fusing is the back end's job, and lazy types would be compiled for each formula.
Base.@nospecializeinfer function Broadcast.broadcasted(
    ::TracedStyle,
    @nospecialize(f),
    @nospecialize(lazy...),
)
    args = Any[arg isa Broadcast.Broadcasted ? evaluated(arg, lazy) : arg for arg in lazy]
    result = broadcast_at_once(current_trace(), f, args)
    result === nothing || return result.value
    plain = Any[x isa TracedArray ? collect(x) : x isa TracedNumber ? Ref(x) : x for x in args]
    return stacked_numbers(broadcast(f, plain...))
end

function Base.map(@nospecialize(f), x::TracedArray, others::AbstractArray...)
    if any(other -> size(other) != size(x), others)
        throw(DimensionMismatch("`map` over traced arrays needs equal sizes"))
    end
    return f.(x, others...)
end

"Thrown by a write to a traced array. `explain.jl` finds out whose write it was."
struct InPlaceChange <: Exception end

function refuse_mutation()
    current_trace()
    throw(InPlaceChange())
end

Base.setindex!(::TracedArray, _, indices...) = refuse_mutation()
Base.dotview(::TracedArray, indices...) = refuse_mutation()
Broadcast.materialize!(::TracedArray, _) = refuse_mutation()
Broadcast.materialize!(::TracedArray, ::Broadcast.Broadcasted) = refuse_mutation()
