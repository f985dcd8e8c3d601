# A tree is a leaf, or a tuple, named tuple, vector, dictionary or struct of trees.
#
# A struct's children are the fields that hold floats or arrays. Its other fields, such as a size or
# an activation function, are its *settings*, and are kept as they are.

"The type and size of an array, for compiling without one."
struct ArraySpec
    type::DataType
    dims::Shape
end

# So that a model's own code can work out the state that goes with some parameters.
Base.eltype(spec::ArraySpec) = spec.type
Base.zero(spec::ArraySpec) = spec

"A function's arguments, as a tree whose paths start with their `names`."
struct Arguments
    names::Vector{String}
    values::Vector{Any}
end

function Arguments(@nospecialize(values::Tuple))
    names = length(values) == 1 ? ["the argument"] : ["argument $i" for i in 1:length(values)]
    return Arguments(names, Any[values...])
end

"How deep a tree may be. One that holds itself is refused by this."
const MAX_DEPTH = 200

is_container(@nospecialize(x))::Bool = x isa Union{Tuple, NamedTuple} ||
    (x isa Vector && !(eltype(x) <: Number) && !all_numbers(x))
all_numbers(@nospecialize(x::Vector))::Bool = eltype(x) !== Any &&
    !isempty(x) &&
    all(y -> y isa Number, x)

"Whether `x` is a struct of the user's or of a package's, and not a kind of number or array."
function is_struct(@nospecialize(x))::Bool
    x isa Union{Number, AbstractArray, AbstractDict, AbstractRNG, Function, ArraySpec} &&
        return false
    return isstructtype(typeof(x)) && !(Base.moduleroot(parentmodule(typeof(x))) in (Base, Core))
end

"Whether `x` is, or holds, something that a program takes as an array."
function is_data(@nospecialize(x), depth::Int = 0)::Bool
    depth > MAX_DEPTH && throw(HotLoopError("A $(typeof(x)) holds itself, or nests too deeply."))
    x isa Union{AbstractFloat, Traced, ArraySpec, CounterRNG} && return true
    (is_container(x) || x isa AbstractDict) && return any(y -> is_data(y, depth + 1), values(x))
    is_struct(x) && return !isempty(data_fields(x, depth + 1))
    return x isa AbstractArray && !(x isa AbstractRange)
end

function data_fields(@nospecialize(x), depth::Int = 0)::Vector{Any}
    holds_data(name) = isdefined(x, name) && is_data(getfield(x, name), depth)
    return Any[name for name in fieldnames(typeof(x)) if holds_data(name)]
end

is_branch(@nospecialize(x))::Bool = is_container(x) ||
    x isa Union{AbstractDict, Arguments} ||
    (is_struct(x) && is_data(x))

"The names of a branch's children. A dictionary's are sorted, so that equal keys give one order."
function child_names(@nospecialize(tree))::Vector{Any}
    tree isa Arguments && return collect(Any, tree.names)
    is_container(tree) && return collect(Any, keys(tree))
    return tree isa AbstractDict ? sort!(collect(Any, keys(tree)); by = repr) : data_fields(tree)
end

function child(@nospecialize(tree), @nospecialize(name))
    tree isa Arguments && return tree.values[findfirst(==(name), tree.names)]
    return is_container(tree) || tree isa AbstractDict ? tree[name] : getfield(tree, name)
end

function child_path(path::String, @nospecialize(tree), @nospecialize(name))::String
    return tree isa Arguments || isempty(path) ? string(name) : string(path, ".", name)
end

function require_children(path::String, @nospecialize(tree), names::Vector{Any})::Nothing
    if tree isa Arguments
        tree.names == names && return nothing
        throw(HotLoopError("It takes $(length(names)) arguments, not $(length(tree.names))."))
    elseif is_container(tree) || tree isa AbstractDict
        found = child_names(tree)
        (found == names || issetequal(Set{Any}(names), Set{Any}(found))) && return nothing
    elseif is_struct(tree) && all(name -> name isa Symbol && isdefined(tree, name), names)
        return nothing
    end
    what = is_branch(tree) ? "the entries $(Tuple(child_names(tree)))" : "a $(typeof(tree))"
    throw(HotLoopError("$path should have the entries $(Tuple(names)), but it is $what."))
end

"`old` if all of `children` are of that type, and otherwise the narrowest type that they are."
function children_type(@nospecialize(old::Type), children::Vector{Any})::Type
    all(x -> x isa old, children) && return old
    # A vector of numbers would be a leaf.
    return any(x -> x isa Number, children) ? Any : mapreduce(typeof, typejoin, children)
end

"A struct like `old` with these `fields`, or `nothing` if the types of its fields don't allow them."
function with_fields(@nospecialize(old), fields::Vector{Any})
    wrapper = typeof(old).name.wrapper
    general, parameters = Base.unwrap_unionall(wrapper), Any[typeof(old).parameters...]
    for (declared, value) in zip(general.types, fields)
        place = findfirst(x -> x === declared, general.parameters)
        place === nothing || value isa parameters[place] || (parameters[place] = typeof(value))
    end
    # A constructor may check or change its arguments, so it is called only if it must work out the
    # type's parameters.
    for make in (() -> new_struct(wrapper, parameters, fields), () -> wrapper(fields...))
        new = try
            make()
        catch error
            error isa InterruptException ? rethrow() : continue
        end
        new isa wrapper && all(i -> getfield(new, i) === fields[i], eachindex(fields)) && return new
    end
    return nothing
end

function new_struct(@nospecialize(wrapper), parameters::Vector{Any}, fields::Vector{Any})
    type = isempty(parameters) ? wrapper : wrapper{parameters...}
    return ccall(:jl_new_structv, Any, (Any, Ptr{Any}, UInt32), type, fields, length(fields))
end

function refuse_fields(path::String, @nospecialize(old), fields::Vector{Any})
    type = Base.unwrap_unionall(typeof(old).name.wrapper)
    changed = findall(i -> fields[i] !== getfield(old, i), eachindex(fields))
    place = changed[something(findfirst(i -> !(type.types[i] isa TypeVar), changed), 1)]
    name, field = nameof(type), fieldname(type, place)
    message = "$path is a $name, whose field `$field::$(type.types[place])` can't hold a traced " *
        "value. Give the field a type parameter, as in `struct $name{A}; $field::A; end`."
    throw(HotLoopError(message))
end

"""
A branch like `old`, with other `children`. `form` says what a struct becomes if it can't hold them:
a named tuple, or with `:exact` an error. With `:named` it always becomes a named tuple.
"""
function rebuilt(path::String, @nospecialize(old), names::Vector{Any}, children::Vector{Any}, form)
    old isa Tuple && return Tuple(children)
    old isa Arguments && return Arguments(old.names, children)
    if old isa Vector
        return form === :plain ? children : collect(children_type(eltype(old), children), children)
    elseif old isa AbstractDict
        return Dict{keytype(old), children_type(valtype(old), children)}(zip(names, children))
    elseif !(old isa NamedTuple) && form !== :named
        # Where a gradient has `nothing`, as for ids, the struct keeps what it had.
        given = Dict{Any, Any}(name => x for (name, x) in zip(names, children) if x !== nothing)
        fields = Any[get(given, name, getfield(old, name)) for name in fieldnames(typeof(old))]
        new = with_fields(old, fields)
        new === nothing || return new
        form === :exact && refuse_fields(path, old, fields)
    end
    return NamedTuple{Tuple(names)}(Tuple(children))
end

"""
Like `map_tree`, but `f` first gets the leaf's path, such as `"state.layers.2.weight"`. `form` is as
for `rebuilt`, or `:plain` to take dictionaries and structs as leaves, or `:none` to build nothing.
"""
function map_paths(@nospecialize(f), path::String, trees::Vector{Any}, form = :loose, depth = 0)
    tree = trees[1]
    (form === :plain ? is_container(tree) : is_branch(tree)) || return f(path, trees...)
    depth > MAX_DEPTH && throw(HotLoopError("A $(typeof(tree)) holds itself, or nests too deeply."))
    names, children = child_names(tree), Any[]
    foreach(i -> require_children(path, trees[i], names), 2:length(trees))
    for name in names
        below = child_path(path, tree, name)
        push!(children, map_paths(f, below, Any[child(x, name) for x in trees], form, depth + 1))
    end
    return form === :none ? nothing : rebuilt(path, tree, names, children, form)
end

struct OnLeaves
    f::Any
end
(visit::OnLeaves)(::String, @nospecialize(leaves...)) = visit.f(leaves...)

"`map_tree`, looking inside dictionaries and structs too."
function map_leaves(@nospecialize(f), @nospecialize(trees...); form::Symbol = :loose)
    return map_paths(OnLeaves(f), "the tree", Any[trees...], form)
end

"""
    map_tree(f, trees...; structs = false)

Apply `f` to the matching leaves of nested tuples, named tuples and vectors, keeping the structure.
With `structs = true` it looks inside dictionaries and structs too, as a gradient does. A struct
whose fields can't hold the results becomes a named tuple.

    map_tree(+, (; a = 1, b = (2, 3)), (; a = 10, b = (20, 30)))  # (a = 11, b = (22, 33))
"""
function map_tree(@nospecialize(f), @nospecialize(trees...); structs::Bool = false)
    return map_leaves(f, trees...; form = structs ? :loose : :plain)
end

"""
    leaves(tree; structs = false)

The leaves that [`map_tree`](@ref) visits, in order. An array of numbers is one leaf.

    leaves((; a = 1, b = ([2, 3], 4)))  # Any[1, [2, 3], 4]
"""
function leaves(@nospecialize(tree); structs::Bool = false)::Vector{Any}
    found = Any[]
    map_leaves(leaf -> (push!(found, leaf); nothing), tree; form = structs ? :none : :plain)
    return found
end

all_leaves(@nospecialize(tree))::Vector{Any} = leaves(tree; structs = true)

"The path and value of each setting of each struct in a tree, and of the struct's type."
function settings!(found::Vector{Pair{String, Any}}, path::String, @nospecialize(tree))
    is_branch(tree) || return found
    names = child_names(tree)
    if is_struct(tree) && !(tree isa Arguments)
        push!(found, path => typeof(tree).name.wrapper)
        for name in setdiff(fieldnames(typeof(tree)), names)
            isdefined(tree, name) && push!(found, "$path.$name" => getfield(tree, name))
        end
    end
    for name in names
        settings!(found, child_path(path, tree, name), child(tree, name))
    end
    return found
end

settings_of(path::String, @nospecialize(tree)) = settings!(Pair{String, Any}[], path, tree)

"Refuse a tree whose structs don't have the `expected` types and settings."
function require_settings(expected::Vector{Pair{String, Any}}, path::String, @nospecialize(tree))
    found = Dict{String, Any}(isempty(expected) ? expected : settings_of(path, tree))
    for (place, value) in expected
        haskey(found, place) && isequal(found[place], value) && continue
        throw(HotLoopError("$place was $(repr(value)) when compiled, and can't change."))
    end
    return nothing
end
