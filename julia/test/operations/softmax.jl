using HotLoop: logsoftmax, softmax

@testset "softmax gives the values worked on paper, and does not overflow" begin
    x = [0.0 1000.0; log(3) 0.0]
    @test compiled(softmax, x) ≈ [0.25 1; 0.75 0]
    @test compiled(logsoftmax, x) ≈ [log(0.25) 0; log(0.75) -1000]
    @test compiled(x -> softmax(x; dims = 2), [0 0 0 0]) == fill(0.25, 1, 4)
    @test gradient(x -> logsoftmax(x)[1], [0.0, log(3)]) ≈ [0.75, -0.75]
end

@testset "softmax is one node until a back end decomposes it" begin
    program, _ = HotLoop.Tracer.record((s, _, x) -> (s, softmax(x)), (;), (;), ones(3, 2))
    @test [node.op for node in IR.reachable(IR.roots(program))] == [:input, :softmax]
    @test count("stablehlo.exponential", IR.stablehlo(program)) == 1
end

@testset "a composite's forward pass is shared with its derivative" begin
    f = compile(x -> value_and_gradient(y -> softmax(y)[1], x), ones(3))
    @test count("stablehlo.exponential", stablehlo(f)) == 1
end
