# Statistics' functions on traced arrays. Its own methods for `dims` work in place.

function reduced_count(@nospecialize(x), @nospecialize(dims))::Int
    return prod(Int[size(x, axis) for axis in reduced_axes(x, dims)])
end

Base.@nospecializeinfer function mean_of(@nospecialize(f), @nospecialize(x), @nospecialize(dims))
    return broadcast(/, reduce_traced(f, +, x, dims, nothing), reduced_count(x, dims))
end

Statistics.mean(@nospecialize(f), x::TracedArray; dims = :) = mean_of(f, x, dims)
Statistics.mean(x::Symbolic; dims = :) = mean_of(identity, as_traced(x), dims)

function Statistics.var(x::Symbolic; corrected::Bool = true, mean = nothing, dims = :)
    x = as_traced(x)
    centred = x .- (mean === nothing ? Statistics.mean(x; dims) : mean)
    return sum(abs2, centred; dims) ./ (reduced_count(x, dims) - corrected)
end

Statistics.std(x::Symbolic; options...) = sqrt.(Statistics.var(x; options...))
