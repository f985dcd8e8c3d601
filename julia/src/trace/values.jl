# Traced values. Each names an entry on the tape that the current task is recording.

for (name, super) in (:TracedFloat => AbstractFloat, :TracedInteger => Integer)
    @eval struct $name{T} <: $super
        trace::Trace
        id::Id
        $name{T}(t::Trace, id::Id) where {T} = new{T}(t, id)
    end
end

"""
A symbolic number. Inside a broadcast it stands for every element at once, which is how any scalar
function of the user's can be broadcast.
"""
const TracedNumber{T} = Union{TracedFloat{T}, TracedInteger{T}}

const TracedBool = TracedInteger{Bool}

"""
A symbolic array of `T`s. It can't be changed in place. `E` is the traced number that indexing
gives, with one exception: `Bool` has no subtypes, so an array of flags claims to hold `Bool`s, and
a method for `AbstractVector{Bool}` takes it.
"""
struct TracedArray{T, N, E} <: AbstractArray{E, N}
    trace::Trace
    id::Id
    dims::NTuple{N, Int}
end

const Traced = Union{TracedNumber, TracedArray}

Base.size(x::TracedArray) = x.dims
Base.IndexStyle(::Type{<:TracedArray}) = IndexLinear()
Base.IteratorEltype(::Type{<:TracedArray{Bool}}) = Base.EltypeUnknown()
Base.similar(::TracedArray{Bool}, ::Type{Bool}, dims::Dims) = Array{TracedBool}(undef, dims)

Base.show(io::IO, x::TracedNumber{T}) where {T} = print(io, "traced ", T)
Base.string(x::TracedInteger) = repr(x)
Base.show(io::IO, x::TracedArray{T}) where {T} = print(io, "traced ", T, " array of size ", x.dims)
Base.show(io::IO, ::MIME"text/plain", x::TracedArray) = show(io, x)

shape(@nospecialize(x))::Shape = collect(Int, size(x))

"Whether an array is traced, or holds traced numbers."
is_symbolic(x::AbstractArray)::Bool = x isa TracedArray || eltype(x) <: TracedNumber

number_type(::Type{T}) where {T} = T <: AbstractFloat ? TracedFloat{T} : TracedInteger{T}

with_id(x::TracedNumber, id::Id) = typeof(x)(x.trace, id)
with_id(x::TracedArray, id::Id) = typeof(x)(x.trace, id, x.dims)

@noinline function new_value(t::Trace, id::Id, rank::Int)
    type, dims = kind_of(t, id)
    rank == 0 && return number_type(type)(t, id)
    element = type === Bool ? Bool : number_type(type)
    return TracedArray{type, rank, element}(t, id, Tuple(IR.at_rank(dims, rank)))
end

"An entry as an array with `rank` axes, or as a number if that is 0."
function value_at(t::Trace, id::Id, rank::Int)
    key = Int(t.entries[id].kind) << 8 + rank
    prototype = get(t.prototypes, key, nothing)
    prototype === nothing || return with_id(prototype, id)
    return t.prototypes[key] = new_value(t, id, rank)
end

"A node as a number."
number(node::Node) = value_at(current_trace(), push_node!(current_trace(), node), 0)

"A node as a number, or as an array of size `dims`."
function traced(node::Node, dims::Shape)
    t = current_trace()
    return value_at(
        t,
        push_node!(t, isempty(dims) ? node : IR.reshape_to(node, dims)),
        length(dims),
    )
end

"Makes a broadcast start again, and call its function on each element in turn."
struct NeedsElements <: Exception end

"Refuse a number that stands for every element of a broadcast, where just one is needed."
function require_single(t::Trace, id::Id)::Id
    isempty(dims_of(t, id)) && return id
    :broadcast in t.scopes && throw(NeedsElements())
    message = "A function that was broadcast or mapped over a traced array kept an element for " *
        "later. Return what it computes instead, or write a `for` loop."
    throw(HotLoopError(message))
end

"The type that a program holds values of type `type` in."
function element_type(@nospecialize(type::Type))::DataType
    type in IR.ELEMENT_TYPES && return type
    type <: TracedNumber && isconcretetype(type) && return type.parameters[1]
    type <: Union{Int8, Int16, UInt8, UInt16, UInt32} && return Int64
    type <: Union{AbstractIrrational, Rational} && return Float64
    throw(HotLoopError("$type can't be traced. Use Float32, Float64, Int32, Int64 or Bool."))
end

const Native = Union{IR.ELEMENT_TYPES...}

"The entry of a traced value. An ordinary number or array becomes a constant."
function id_of(t::Trace, x::Traced)::Id
    return x.trace === t ? x.id : throw(HotLoopError(IR.FOREIGN_VALUE))
end
id_of(t::Trace, x::Native)::Id = push_number!(t, x)

function id_of(t::Trace, x::Array{<:Native})::Id
    isconcretetype(eltype(x)) && !isempty(x) || return other_id(t, x)
    length(x) <= 16 && return push_array!(t, copy(x))
    # A function may read one large array many times, and may change it in between.
    known = get(t.captured, x, Id(0))
    known != 0 && same_bits(x, t.arrays[t.entries[known].data])::Bool && return known
    return t.captured[x] = push_array!(t, copy(x))
end

id_of(t::Trace, @nospecialize(x))::Id = other_id(t, x)

function other_id(t::Trace, @nospecialize(x))::Id
    x isa Real && return push_number!(t, convert(element_type(typeof(x)), x))
    x isa AbstractArray || throw(HotLoopError("A $(typeof(x)) is neither a number nor an array."))
    isempty(x) && throw(HotLoopError("Empty arrays can't be traced."))
    whole = unwrapped(x)
    whole isa Traced && return id_of(t, whole)
    type = eltype(x)
    if isconcretetype(type) && !(type <: TracedNumber)
        return push_array!(t, Array{element_type(type)}(x))
    end
    elements = vec(collect(Any, x))
    all(y -> y isa Real, elements) || throw(HotLoopError("A $(typeof(x)) must hold only numbers."))
    joined = push_entry!(t, join_entry!(t, 1, promoted(t, elements)))
    return reshaped!(t, joined, shape(x))
end

"A matrix that LinearAlgebra has wrapped around a traced array, as a traced array. Otherwise `x`."
unwrapped(@nospecialize(x)) = x

"Like `id_of`, for a value that must not stand for all the elements of a broadcast."
function whole_id(t::Trace, @nospecialize(x))::Id
    id = id_of(t, x)::Id
    return x isa TracedNumber ? require_single(t, id) : id
end

"`x` as a traced value."
as_traced(x::Traced) = x
as_traced(@nospecialize(x)) = value_at(current_trace(), id_of(current_trace(), x), ndims(x))

function reshaped!(t::Trace, id::Id, dims::Shape)::Id
    kind_number(t, type_of(t, id), dims) == t.entries[id].kind && return id
    return record!(nodes -> IR.reshape_to(nodes[1], dims), t, :reshape, dims, (id,))
end

const KIND_SETTINGS = Vector{Int}[[kind] for kind in eachindex(IR.ELEMENT_TYPES)]

function converted!(t::Trace, id::Id, type::DataType)::Id
    type_of(t, id) === type && return id
    settings = KIND_SETTINGS[number_kind(type)]
    return record!(nodes -> IR.convert_to(nodes[1], type), t, :convert, settings, (id,))
end

"The entries of `values`, converted to one element type."
function promoted(t::Trace, values::Vector{Any})::Vector{Id}
    ids = Id[whole_id(t, value) for value in values]
    # Promotion gives whichever type comes last in `IR.ELEMENT_TYPES`.
    type = t.kinds[maximum(id -> number_kind(type_of(t, id)), ids)][1]
    return map!(id -> converted!(t, id, type), ids, ids)
end

"The operation `build` on `ids`, as a value with `rank` axes. See [`Recipe`](@ref)."
function applied(@nospecialize(build), name::Symbol, settings::Vector{Int}, rank::Int, ids)
    t = current_trace()
    return value_at(t, record!(build, t, name, settings, ids), rank)
end

"The operation `build(node)` on one value."
Base.@nospecializeinfer function applied_to(
    @nospecialize(build),
    name::Symbol,
    settings::Vector{Int},
    @nospecialize(x),
    rank::Int = x isa AbstractArray ? ndims(x)::Int : 0,
)
    return applied(nodes -> build(nodes[1]), name, settings, rank, (id_of(current_trace(), x)::Id,))
end

"The nodes of traced or ordinary values."
function nodes_of(values::Vector{Any})::Vector{Node}
    t = current_trace()
    return nodes_at(t, Id[id_of(t, x) for x in values])
end

node_of(@nospecialize(x))::Node = nodes_of(Any[x])[1]
