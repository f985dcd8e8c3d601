# julia --project=julia julia/test/runtests.jl [topic...]
module HotLoopTests

    # The tests' own code runs once, so compiling it well would only cost time.
    Base.Experimental.@optlevel 0

    using HotLoop
    using HotLoop: Engine, IR
    using LinearAlgebra
    using Random
    using Test

    include("support.jl")
    include("random_graph.jl")
    include("random_loop.jl")

    const TOPICS = [
        "operations",
        "products",
        "arrays",
        "graphs",
        "loops",
        "gradients",
        "enzyme",
        "planning",
        "resources",
        "random",
        "models",
        "corpus",
        "errors",
        "docs",
        "extensions",
    ]

    function passes(set::Test.DefaultTestSet)
        return set.n_passed + sum(passes, set.results; init = 0)
    end
    passes(::Test.Result) = 0

    skips(set::Test.DefaultTestSet) = sum(skips, set.results; init = 0)
    skips(result::Test.Result) = Int(result isa Test.Broken)

    function main(topics)
        passed, failed, skipped = try
            set = with_empty_cache() do
                @testset verbose = true "HotLoop" begin
                    @testset "$topic" for topic in topics
                        include(joinpath(@__DIR__, "$topic.jl"))
                    end
                end
            end
            passes(set), 0, skips(set)
        catch error
            error isa Test.TestSetException || rethrow()
            error.pass, error.fail + error.error, error.broken
        end
        println("$passed passed, $failed failed, $skipped skipped")
        return failed == 0
    end

end

HotLoopTests.main(isempty(ARGS) ? HotLoopTests.TOPICS : ARGS) || exit(1)
