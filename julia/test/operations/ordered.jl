using HotLoop.Tracer: node_of

# Columns that are long enough for the radix sort, with keys that strain it.

function hard_columns(rng, T, n)
    wild = T <: Integer ? T[typemin(T), typemax(T), 0, -1] : T[NaN, -NaN, Inf, -Inf, 0, -0.0]
    anything = reinterpret(T, rand(rng, sizeof(T) == 4 ? Int32 : Int64, n))
    # Keys at every scale make each level's first bucket hold nearly all of them.
    nested = reinterpret(T, (sizeof(T) == 4 ? Int32(1) : 1) .<< rand(rng, 0:(8sizeof(T) - 2), n))
    return T[anything nested rand(rng, wild, n) rand(rng, 1:9, n) 1:n n:-1:1 ones(n)]
end

@testset "ranks of $T are those of Base's stable sort" for T in IR.NUMBERS
    for n in (25, 300, 5000)
        x = hard_columns(Xoshiro(n), T, n)
        windows = [(0, n), (0, 1), (0, 20), (7, 3), (n ÷ 2, 1), (n ÷ 4, n ÷ 2), (n - 1, 1)]
        cases = [[way, window...] for way in 0:1 for window in windows]
        actual = compiled(x) do x
            nodes = [IR.add(IR.draft(:partial_argsort, [node_of(x)]; attrs)) for attrs in cases]
            return Any[HotLoop.Tracer.traced(node, node.dims) for node in nodes]
        end
        keys = map(key -> iszero(key) ? zero(T) : key, x)
        orders = [stack(sortperm(c; rev) for c in eachcol(keys)) .- 1 for rev in (false, true)]
        @test actual == [orders[way + 1][first .+ (1:count), :] for (way, first, count) in cases]
    end
end
