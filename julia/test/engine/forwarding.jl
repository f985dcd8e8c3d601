# Reads of a large table that was just scattered into, against the graph's reference.

@testset "a forwarded read sees every scatter before it" begin
    rng, total = Xoshiro(1), 12 * 20_000
    for _ in 1:(8EFFORT)
        graph = IR.Graph()
        parameters, inputs = [IR.input(graph, Float64, [total])], Any[Float64.(1:total)]
        function given(array)
            push!(inputs, array)
            return last(push!(parameters, IR.input(graph, eltype(array), [size(array)...])))
        end
        some_ids(rows) = given(rand(rng, [-2:9; total ÷ rows .+ (-1:1); 2^62; typemin(Int)], 9))
        table, reads = parameters[1], IR.Node[]
        matrix(rows) = IR.reshape_to(table, [rows, total ÷ rows])
        for _ in 1:3
            op, rows, read = rand(rng, [:scatter, :scatter_add]), rand(rng, [1, 2, 3, 12], 2)...
            values = given(rand(rng, -9.0:9.0, rows, 9))
            table = IR.scatter(op, matrix(rows), some_ids(rows), values)
            push!(reads, IR.gather(matrix(read), some_ids(read)))
            push!(reads, IR.slice(matrix(4), [1, 7], [1, -2], [2, 3]))
        end
        is_whole_scatter(node) = startswith(string(node.op), "sca") && length(node) == total
        @test !any(is_whole_scatter, IR.reachable(Engine.match_patterns(reads)))
        body = IR.Body(parameters, push!(reads, table))
        actual = compiled(inputs) do xs
            results = IR.inline(body, HotLoop.Tracer.nodes_of(collect(Any, xs)))
            return Any[HotLoop.Tracer.traced(y, y.dims) for y in results]
        end
        @test map(vec, actual) == map(vec, IR.interpret(body, inputs))
    end
end
