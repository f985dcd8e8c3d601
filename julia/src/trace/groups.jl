# Finding the entries that can be one batched operation (after Neubig et al. 2017,
# arXiv:1705.07860). They have the same recipe, and each operand of theirs is either one value that
# they share, or a column of one earlier batch. So no member of a group depends on another.

"Fewer entries than this are lowered one by one."
const SMALLEST_BATCH = 8

"Recipes that pass no gradient back, though their result is a float."
const OPAQUE = (:stop, :floor, :round)

"""
Which entries a gradient could reach from `roots`. They must not share a batch with others, whose
slopes would be multiplied by zero, and might be infinite.
"""
function on_gradient_path(t::Trace, pending::Vector{Id}, roots::Vector{Id})::BitSet
    reached = BitSet(id for id in roots if is_pending(t, id))
    for id in Iterators.reverse(pending)
        id in reached || continue
        if is_float(t, id) && !(recipe_of(t, id).name in OPAQUE)
            foreach(x -> is_pending(t, x) && push!(reached, x), operands_of(t, id))
        end
    end
    return reached
end

"The `pending` entries by their distance from those that are lowered, the nearest first."
function levels(t::Trace, pending::Vector{Id})::Vector{Vector{Id}}
    found = Vector{Id}[]
    for id in pending
        depth = 1
        for x in operands_of(t, id)
            is_pending(t, x) && (depth = max(depth, t.scratch[x] + 1))
        end
        t.scratch[id] = depth
        depth > length(found) && push!(found, Id[])
        push!(found[depth], id)
    end
    return found
end

"Which open loop's body an entry was recorded in, or 0. A value from outside must not depend on it."
body_of(t::Trace, id::Id)::Int = searchsortedlast(t.bodies, id)

"What the same operand of every member of a group has in common."
function operand_class(t::Trace, id::Id)::Int
    entry = t.entries[id]
    entry.recipe == ARRAY && t.uses[id] >= SMALLEST_BATCH && return -(Int(id) << 32)
    return is_constant(t, id) ? -entry.kind : t.source[id]
end

"Whether two entries that are constants, or have their sources, are known to be equal."
function are_same(t::Trace, a::Id, b::Id)::Bool
    x, y = t.entries[a], t.entries[b]
    (x.recipe == NUMBER || y.recipe == NUMBER) && return x == y
    if x.recipe == ARRAY || y.recipe == ARRAY
        x.recipe == y.recipe && x.kind == y.kind || return false
        return a == b || same_bits(t.arrays[x.data], t.arrays[y.data])::Bool
    end
    return t.source[a] == t.source[b] && t.column[a] == t.column[b]
end

function same_bits(a::Array{T}, b::Array{T})::Bool where {T}
    size(a) == size(b) || return false
    return ccall(:memcmp, Cint, (Ptr{T}, Ptr{T}, Csize_t), a, b, sizeof(a)) == 0
end
same_bits(::Array, ::Array)::Bool = false

function is_repeat(t::Trace, a::Id, b::Id)::Bool
    return all(((x, y),) -> are_same(t, x, y), zip(operands_of(t, a), operands_of(t, b)))
end

"For each member, the first that computes the same. `nothing` if over `most` values are computed."
function originals(t::Trace, members::Vector{Id}, most::Int)::Union{Vector{Id}, Nothing}
    distinct, found = Id[], Id[]
    for id in members
        place = findfirst(x -> is_repeat(t, x, id), distinct)
        if place === nothing
            length(push!(distinct, id)) > most && return nothing
        end
        push!(found, distinct[something(place, length(distinct))])
    end
    return found
end

function add_group!(t::Trace, groups::Vector{Vector{Id}}, members::Vector{Id})::Nothing
    push!(groups, members)
    for (column, id) in enumerate(members)
        t.source[id] = length(t.sources) + length(groups)
        t.column[id] = length(members) == 1 ? 0 : column
    end
    return nothing
end

"Add the groups that a class of like entries makes, and give each entry its future source."
function add_class!(t::Trace, groups::Vector{Vector{Id}}, members::Vector{Id})::Nothing
    size = prod(dims_of(t, members[1]))
    # A loop may work out the same few weights on every pass. Those are better shared than batched.
    few = length(members) < SMALLEST_BATCH ? members : originals(t, members, size >= 64 ? 16 : 1)
    if few !== nothing
        for (id, original) in zip(members, few)
            id == original && add_group!(t, groups, Id[id])
            t.source[id], t.column[id] = t.source[original], 0
        end
        return nothing
    end
    # A batch of the users of a large value would hold a copy of it for each.
    is_table(id::Id)::Bool = size >= 1024 && t.uses[id] >= 64
    foreach(id -> is_table(id) && add_group!(t, groups, Id[id]), members)
    rest = filter!(!is_table, members)
    return isempty(rest) ? nothing : add_group!(t, groups, rest)
end

"The `pending` entries in groups, each after those that it reads."
function grouped!(t::Trace, pending::Vector{Id}, roots::Vector{Id})::Vector{Vector{Id}}
    groups, reached = Vector{Id}[], on_gradient_path(t, pending, roots)
    classes, numbers, words = Vector{Id}[], Dict{Words, Int}(), t.key.list
    for (depth, level) in enumerate(levels(t, pending))
        for id in level
            push!(empty!(words), t.entries[id].recipe)
            push!(words, 2depth + (id in reached))
            if isempty(recipe_of(t, id).runs)
                foreach(x -> push!(words, operand_class(t, x)), operands_of(t, id))
            else
                push!(words, body_of(t, id))
            end
            number = get(numbers, t.key, 0)
            number == 0 && (number = numbers[Words(copy(words))] = length(push!(classes, Id[])))
            push!(classes[number], id)
        end
        foreach(members -> add_class!(t, groups, members), classes)
        empty!(classes)
    end
    return groups
end
