# julia --project=julia julia/test/runtests.jl [topic...]
#
# The folders mirror `src`. A topic is a folder, such as `engine`, or a file, as `engine/products`.
module HotLoopTests

    # The tests' own code runs once, so compiling it well would only cost time.
    Base.Experimental.@optlevel 0

    using HotLoop
    using HotLoop: Engine, IR
    using LinearAlgebra
    using Random
    using Test

    include("support/support.jl")

    const TOPICS = [
        "ir",
        "operations",
        "trace",
        "enzyme",
        "engine",
        "bridge",
        "models",
        "corpus",
        "docs",
        "extensions",
    ]

    function files_of(topic)
        path = joinpath(@__DIR__, topic)
        return isdir(path) ? readdir(path; join = true) : ["$path.jl"]
    end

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
                        foreach(include, files_of(topic))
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
