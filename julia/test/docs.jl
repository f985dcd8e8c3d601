const GUIDE = joinpath(pkgdir(HotLoop), "..", "docs", "guides", "julia.md")

"Run the fenced Julia examples of `text`, in one module. A line that ends in `# true` must be true."
function test_examples(text)
    sandbox = Module()
    include_string(sandbox, "using HotLoop")
    examples = [found[1] for found in eachmatch(r"^```julia\n(.*?)^```"ms, text)]
    @test !isempty(examples)
    for example in examples
        code = replace(example, r"^(.*\S) +# true$"m => s"@assert \1")
        @test (include_string(sandbox, code); true)
    end
end

@testset "the examples in the models' and compilers' docstrings give their stated results" begin
    source = joinpath(pkgdir(HotLoop), "src")
    files = [readdir(joinpath(source, "models"); join = true); joinpath(source, "compile.jl")]
    test_examples(join(read(file, String) for file in files))
end

# An installed package has no `docs` folder.
if isfile(GUIDE)
    guide = read(GUIDE, String)

    @testset "the guide's examples run, and give the results that they state" begin
        test_examples(guide)
    end

    @testset "the guide names everything that is exported" begin
        @test filter(name -> !occursin(Regex("`$name[`(]"), guide), names(HotLoop)) == []
    end
end
