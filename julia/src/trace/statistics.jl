# Statistics' functions on traced arrays. Its own methods for `dims` work in place.

function reduced_count(@nospecialize(x), @nospecialize(dims))::Int
    return prod(Int[size(x, axis) for axis in reduced_axes(x, dims)])
end

function Statistics.mean(@nospecialize(f), x::TracedArray; dims = :)
    return sum(f, x; dims) ./ reduced_count(x, dims)
end
Statistics.mean(x::TracedArray; dims = :) = sum(x; dims) ./ reduced_count(x, dims)

function Statistics.var(x::Symbolic; corrected::Bool = true, mean = nothing, dims = :)
    x = as_traced(x)
    centred = x .- (mean === nothing ? Statistics.mean(x; dims) : mean)
    return sum(abs2, centred; dims) ./ (reduced_count(x, dims) - corrected)
end

Statistics.std(x::Symbolic; options...) = sqrt.(Statistics.var(x; options...))
Statistics.mean(x::Array{<:TracedNumber}; dims = :) = Statistics.mean(as_traced(x); dims)
