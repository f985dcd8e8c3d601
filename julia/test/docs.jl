const GUIDE = joinpath(pkgdir(HotLoop), "..", "docs", "julia.md")

# An installed package has no `docs` folder.
if isfile(GUIDE)
    guide = read(GUIDE, String)

    @testset "the guide's examples run, and give the results that they state" begin
        sandbox = Module()
        examples = [found[1] for found in eachmatch(r"^```julia\n(.*?)^```"ms, guide)]
        @test !isempty(examples)
        for example in examples
            code = replace(example, r"^(.*\S) +# true$"m => s"@assert \1")
            @test (include_string(sandbox, code); true)
        end
    end

    @testset "the guide names everything that is exported" begin
        @test filter(name -> !occursin(Regex("`$name[`(]"), guide), names(HotLoop)) == []
    end
end
