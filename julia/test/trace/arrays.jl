@testset "reductions of $T at width $width" for T in IR.NUMBERS, width in WIDTHS
    rng = Xoshiro(width)
    f(x, signs, dims) = Any[
        sum(x; dims),
        sum(x .* signs; dims),
        maximum(x; dims),
        minimum(x; dims),
        prod(signs; dims),
    ]
    @testset "size $size" for size in (
            (1, 1, 1),
            (3, 5, 2),
            (17, 1, 4),
            (67, 300, 2),
            (20_011, 1, 1),
        )
        x, signs = convert(Array{T}, rand(rng, -99:99, size)), rand(rng, T[-1, 1], size)
        for dims in ([1], [2], [3], [1, 3], [2, 3], [1, 2, 3])
            @test same_values(compiled((x, s) -> f(x, s, dims), x, signs; width), f(x, signs, dims))
        end
    end
end

@testset "extremes keep NaN and infinity" for T in FLOATS, width in WIDTHS
    f(x) = Any[op(x; dims) for op in (maximum, minimum, sum) for dims in (1, 2)]
    for special in (NaN, Inf, -Inf)
        x = ones(T, 70, 70)
        x[diagind(x)] .= special
        @test same_bits(compiled(f, x; width), f(x))
    end
end

@testset "a long Float32 sum stays accurate" begin
    x = fill(0.1f0, 1_000_000)
    @test compiled(sum, x) ≈ 1_000_000 * Float64(0.1f0) rtol = 1.0e-5
end

test_like_julia(
    [
        "elements" => (x, i) -> (x[2, 3], x[end], x[CartesianIndex(1, 2)], x[2, 3, 1], first(x)),
        "ranges" => (x, i) -> (x[:, 2], x[2, :], x[2:3, end:-2:1], x[:], x[3:7], view(x, :, 2:3)),
        "constant ids" => (x, i) -> (x[[3, 1, 1], :], x[:, [1 2; 3 4]], x[[true, false, true], :]),
        "traced ids" => (x, i) -> (x[:, i], x[i, :], x[i, i], x[i], x[i[1], i[2]], x[2, i]),
        "ids into constants" => (x, i) -> ([5.0, 6, 7][i], [1 2 3; 4 5 6][:, i], [5, 6, 7][i[1]]),
        "shapes" => (x, i) -> (vec(x), reshape(x, 2, :, 2), dropdims(x[1:1, :]; dims = 1), x', i'),
        "permutations" => (x, i) -> permutedims(reshape(x, 2, 3, 1, 2), (4, 1, 3, 2)),
        "reversals" => (x, i) -> (reverse(x), reverse(x; dims = 2), reverse(i)),
        "repeats" => (x, i) -> (repeat(x, 2), repeat(x, 2, 3), repeat(i, 1, 2)),
        "joins" => (x, i) -> ([x; x], [x x], [x; i'], vcat(i, 1), cat(x, x; dims = 3), [ones(3) x]),
        "numbers into arrays" => (x, i) -> ([x[1], x[2]], [x[1], 1] .+ x[1:2], fill(x[1], 2, 2)),
        "whole reductions" =>
            (x, i) -> (sum(x), sum(abs2, x), prod(i), maximum(abs, x), sum(x; init = 1.0)),
        "counts" => (x, i) -> (count(x .> 0), any(x .> 3), all(>(-9), x), any(x .> 0; dims = 1)),
        "norms" => (x, i) -> (norm(x, Inf), norm(x, 1), norm(x[1:1])),
        "array arithmetic" => (x, i) -> (x + x, x - 2x, -x, x / 2, x + ones(3, 4), map(+, x, x)),
        "broadcasts" => (x, i) -> (x .+ i', x .* (1:3), i .== i', x .+ Ref(1), (_ -> 1).(x)),
        "columns" => (x, i) -> sum(column -> column .* column, eachcol(x)),
        "constants" => (x, i) -> (zero(x), 1.5, [1, 2], size(x, 1)),
        "scatters" =>
            (x, i) -> (scatter_add(x, i, x), scatter(x, i, 2x[:, i]), scatter_add(i, i, i)),
    ],
    whole(Xoshiro(1), Float64, 3, 4),
    [3, 1, 3, 2],
)

@testset "gather and scatter of $T at width $width" for T in IR.ALL_TYPES, width in WIDTHS
    rng = Xoshiro(width)
    for (rows, columns, count) in ((1, 1, 1), (1, 50, 7), (5, 3, 20), (33, 900, 2000))
        table, source = (convert(Array{T}, rand(rng, 0:1, rows, columns)) for _ in 1:2)
        ids = rand(rng, 1:columns, count)
        f(table, source, ids) = scatter(table, ids, source[:, ids])
        expected = copy(table)
        expected[:, ids] = source[:, ids]
        @test compiled(f, table, source, Int32.(ids); width, threads = 3) == expected
    end
end

@testset "first_position finds the first of equal ids" begin
    rng = Xoshiro(1)
    for n in (1, 2, 3, 64, 1000), pool in ([0], -3:3, 1:n, [typemin(Int), typemax(Int), 2^40])
        ids = rand(rng, pool, n)
        @test compiled(first_position, ids) == [findfirst(==(id), ids) for id in ids]
    end
end
