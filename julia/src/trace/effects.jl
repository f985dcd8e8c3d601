# Noticing, and undoing, what a call changes. A broadcast calls its function once for all elements,
# which is right only if the function keeps no count or total, and draws no random numbers.

"Larger arrays and dictionaries that a function captures are taken to be read only."
const MOST_WATCHED = 1024

"Pairs of something that can change, and a copy of what it held."
const Snapshot = Vector{Pair{Any, Any}}

const PlainRNG = Union{Random.TaskLocalRNG, Random.Xoshiro, Random.MersenneTwister}

function fields_of(@nospecialize(x))::Vector{Any}
    return Any[isdefined(x, i) ? getfield(x, i) : undef for i in 1:nfields(x)]
end

"Add what can change in `x`, and in what it holds, down to `depth` levels."
function watch!(snapshot::Snapshot, @nospecialize(x), depth::Int)::Snapshot
    if x isa PlainRNG || (x isa Union{Array, Dict} && length(x)::Int <= MOST_WATCHED)
        push!(snapshot, x => copy(x))
    elseif x isa Union{Core.Box, Base.RefValue, CounterRNG, Function, Tuple, NamedTuple} ||
            x isa Broadcast.Broadcasted ||
            is_struct(x)
        fields = fields_of(x)
        ismutable(x) && push!(snapshot, x => fields)
        depth > 0 && foreach(field -> watch!(snapshot, field, depth - 1), fields)
    end
    return snapshot
end

"A snapshot of Julia's default generator, and of what `roots` hold."
function snapshot_of(roots::Vector{Any})::Snapshot
    snapshot = watch!(Snapshot(), Random.default_rng(), 0)
    foreach(x -> watch!(snapshot, x, 8), roots)
    return snapshot
end

function is_unchanged(@nospecialize(x), @nospecialize(saved))::Bool
    x isa PlainRNG && return copy(x) == saved
    x isa Union{Array, Dict} || return all(map(===, fields_of(x), saved))
    length(x) == length(saved) || return false
    x isa Dict && return all(((key, value),) -> get(x, key, undef) === value, saved)
    element(array::Array, i::Int) = isassigned(array, i) ? array[i] : undef
    return all(i -> element(x, i) === element(saved, i), eachindex(x))
end

function restore!(@nospecialize(x), @nospecialize(saved))::Nothing
    if x isa Union{PlainRNG, Array, Dict}
        copy!(x, saved)
    else
        for (i, (now, old)) in enumerate(zip(fields_of(x), saved))
            now === old || old === undef || setfield!(x, i, old)
        end
    end
    return nothing
end

"Put back whatever has changed since `snapshot`, and return whether anything had."
function undo!(snapshot::Snapshot)::Bool
    changed = filter(((x, saved),) -> !is_unchanged(x, saved), snapshot)
    foreach(((x, saved),) -> restore!(x, saved), changed)
    return !isempty(changed)
end
