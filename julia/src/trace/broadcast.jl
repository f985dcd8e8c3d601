# Broadcasting. The function is called once, on traced numbers that stand for all the elements.

struct TracedStyle <: Broadcast.BroadcastStyle end

Broadcast.BroadcastStyle(::Type{<:TracedArray}) = TracedStyle()
Broadcast.BroadcastStyle(::Type{<:TracedNumber}) = TracedStyle()
Broadcast.BroadcastStyle(style::TracedStyle, ::Broadcast.AbstractArrayStyle) = style

# Recorded at once: fusing is the back end's job, and lazy types would be compiled for each formula.
function Broadcast.broadcasted(::TracedStyle, @nospecialize(f), @nospecialize(args...))
    elements, numbers, arrays, rank = Any[], Any[], Node[], 0
    for lazy in args
        arg = Broadcast.materialize(lazy)
        if arg isa AbstractArray && ndims(arg) > 0
            rank = max(rank, ndims(arg))
            push!(arrays, node_of(arg))
            push!(elements, number(arrays[end]))
        else
            push!(numbers, arg isa Number ? arg : arg[])
            push!(elements, numbers[end])
        end
    end
    rank == 0 && return f(elements...)
    foreach(require_single, numbers)
    dims = IR.at_rank(IR.joint_shape(arrays), rank)
    result = within(() -> f(elements...), :broadcast)
    if !(result isa Real)
        throw(HotLoopError(
            "A function that is broadcast must return a number, not $(summary(result)).",
        ))
    end
    return traced(IR.broadcast_to(node_of(result), dims), dims)
end

function Base.map(f, x::TracedArray, others::AbstractArray...)
    if any(other -> size(other) != size(x), others)
        throw(DimensionMismatch("`map` over traced arrays needs equal sizes"))
    end
    return f.(x, others...)
end

function refuse_mutation()
    message = "A traced array can't be changed in place. Make a new one: write `x = x .+ y` for " *
        "`x .+= y`, and use `scatter` or `scatter_add` to set columns."
    throw(HotLoopError(message))
end

Base.setindex!(::TracedArray, _, indices...) = refuse_mutation()
Base.dotview(::TracedArray, indices...) = refuse_mutation()
Broadcast.materialize!(::TracedArray, _) = refuse_mutation()
Broadcast.materialize!(::TracedArray, ::Broadcast.Broadcasted) = refuse_mutation()
