# Adam's update as one loop: two moving averages, and the step that they scale. The averages then
# run while the square root and the division are pending. The bits are those of three separate
# loops.

"""
A `moment_step`, if the three operations from `index` on are such a step in Float32 on whole
arrays. Its operands are the three results, the five arrays read, and then the six numbers.
"""
function joined_moments(ops::Vector{MicroOp}, index::Int)::Union{Joined, Nothing}
    index + 2 <= length(ops) || return nothing
    mean, square, step = ops[index:(index + 2)]
    codes = Int[ROUTINE_CODES[(op, Float32, Float32)] for op in (:blend, :blend_square, :descend)]
    Int[mean.code, square.code, step.code] == codes || return nothing
    results = Operand[mean.result, square.result, step.result]
    arrays = Operand[mean.args[[2, 4]]; square.args[[2, 4]]; step.args[1]]
    numbers = Operand[mean.args[[1, 3]]; square.args[[1, 3]]; step.args[[2, 5]]]
    fits = step.args[3:4] == results[1:2] &&
        mean.per_column == square.per_column == step.per_column &&
        all(x -> x.uniform, numbers) &&
        !any(x -> x.uniform, Operand[results; arrays]) &&
        !(mean.result in arrays[3:5] || square.result == arrays[5])
    return fits ? Joined(MOMENT_STEP, Operand[results; arrays; numbers], 3) : nothing
end

@noinline function moment_step(::Val{W}, op::Ptr{Word}, frame::Frame, start::Int, n::Int) where {W}
    V = Vec{W, Float32}
    @inline at(i::Int) = locate(Float32, frame, operand(op, i - 1), start)
    new_mean, new_square, new_x, p, q, v, g, x = ntuple(at, Val(8))
    a, b, c, d, size, ϵ = ntuple(@inline(i -> V(unsafe_load(at(8 + i)))), Val(6))
    return each_vector(Val(W), n) do i, lanes
        @inline read(array) = load(V, ahead(array, i), lanes)
        mean, square = blend(a, read(p), b, read(q)), blend_square(c, read(v), d, read(g))
        moved = descend(read(x), size, mean, square, ϵ)
        store(ahead(new_mean, i), mean, lanes)
        store(ahead(new_square, i), square, lanes)
        store(ahead(new_x, i), moved, lanes)
    end
end
