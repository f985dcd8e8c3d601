const CONTRIBUTING = joinpath(pkgdir(HotLoop), "..", "CONTRIBUTING.md")

# An installed package has no such page.
if isfile(CONTRIBUTING)
    @testset "the operation that CONTRIBUTING.md adds passes the generated tests" begin
        blocks = eachmatch(r"^```julia\n(.*?)^```"ms, read(CONTRIBUTING, String))
        definition, front_end = [found[1] for found in blocks]
        include_string(HotLoop.Operations, definition)
        logsumexp = include_string(HotLoop.Tracer, front_end)
        try
            invokelatest() do
                test_operation(:logsumexp)
                example = Example(:logsumexp, 1, Float64)
                test_gradients(["logsumexp" => gradient_case(example)])
                @test compiled(logsumexp, [1000.0 0; 1000 log(3)]) ≈ [(1000 + log(2)) log(4)]
            end
        finally
            delete!(IR.OPERATIONS, :logsumexp)
        end
    end
end
