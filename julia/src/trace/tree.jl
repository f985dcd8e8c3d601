# A tree is a leaf, or a tuple, named tuple or vector of trees.

"The type and size of an array, for compiling without one."
struct ArraySpec
    type::DataType
    dims::Shape
end

# So that a model's own code can work out the state that goes with some parameters.
Base.eltype(spec::ArraySpec) = spec.type
Base.zero(spec::ArraySpec) = spec

is_branch(@nospecialize(x))::Bool = x isa Union{Tuple, NamedTuple} ||
    (x isa Vector && !(eltype(x) <: Number) && !all_numbers(x))
all_numbers(@nospecialize(x::Vector))::Bool = eltype(x) !== Any &&
    !isempty(x) &&
    all(y -> y isa Number, x)

"Like `map_tree`, but `f` first gets the leaf's path, such as `\"state.layers.2.weight\"`."
function map_paths(@nospecialize(f), path::String, trees::Vector{Any})
    tree = trees[1]
    is_branch(tree) || return f(path, trees...)
    names = collect(Any, keys(tree))
    for other in trees[2:end]
        if !is_branch(other) || !issetequal(Set{Any}(names), Set{Any}(collect(Any, keys(other))))
            found = is_branch(other) ? "the entries $(Tuple(keys(other)))" : "a $(typeof(other))"
            throw(HotLoopError("$path should have the entries $(Tuple(names)), but it is $found."))
        end
    end
    children = Any[map_paths(f, "$path.$name", Any[t[name] for t in trees]) for name in names]
    return tree isa Vector ?
        children :
        tree isa Tuple ? Tuple(children) : NamedTuple{keys(tree)}(Tuple(children))
end

"""
    map_tree(f, trees...)

Apply `f` to the matching leaves of nested tuples, named tuples and vectors, keeping the structure.

    map_tree(+, (; a = 1, b = (2, 3)), (; a = 10, b = (20, 30)))  # (a = 11, b = (22, 33))
"""
function map_tree(@nospecialize(f), @nospecialize(trees...))
    return map_paths(OnLeaves(f), "the tree", collect(Any, trees))
end

struct OnLeaves
    f::Any
end
(visit::OnLeaves)(::String, @nospecialize(leaves...)) = visit.f(leaves...)

"""
    leaves(tree)

The leaves of nested tuples, named tuples and vectors, in order. An array of numbers is one leaf.

    leaves((; a = 1, b = ([2, 3], 4)))  # Any[1, [2, 3], 4]
"""
leaves(@nospecialize(tree))::Vector{Any} = append_leaves!(Any[], tree)

function append_leaves!(found::Vector{Any}, @nospecialize(tree))::Vector{Any}
    is_branch(tree) || return push!(found, tree)
    for child in tree
        append_leaves!(found, child)
    end
    return found
end
