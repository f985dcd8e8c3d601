# Reactant.jl and Enzyme.jl, wherever they are installed. This topic comes last, since loading either
# changes who derives a gradient outside a compiled function.

include("ext/device_loop.jl")
include("ext/small_models.jl")

"Import a package if it is installed. `HOTLOOP_TEST_EXTENSIONS=required` makes its absence a failure."
function imported(name::String)::Bool
    if Base.find_package(name) === nothing
        if get(ENV, "HOTLOOP_TEST_EXTENSIONS", "") == "required"
            @test Base.find_package(name) !== nothing
        else
            @test_skip Base.find_package(name) !== nothing
            println("Skipped: the tests of $name.jl, which is not installed.")
        end
        return false
    end
    Base.require(Main, Symbol(name))
    return true
end

@testset "a back end or device that isn't there is refused" begin
    @test_throws "must be :native or :reactant" compile(sin, 1.0; backend = :xla)
    @test_throws "has only :cpu" compile(sin, 1.0; device = :cuda)
    @test_throws "must be :cpu or :cuda" compile(sin, 1.0; backend = :reactant, device = :abacus)
    @test_throws "`threads` is not an option" compile(sin, 1.0; backend = :reactant, threads = 1)
    if HotLoop.reactant_extension() === nothing
        @test_throws "import Reactant" compile(sin, 1.0; backend = :reactant)
    end
end

# Stands in for Reactant's extension of this name, which warns so as it loads.
module ReactantPythonCallExt
    function warn()
        @warn "Failed to import jax. Tracing jax functions won't be supported." exception = "trace"
        @warn "Something else"
    end
end

@testset "loading Reactant says nothing of a missing JAX, and passes other warnings on" begin
    @test_logs (:warn, "Something else") (:warn, "Failed to import a driver") begin
        HotLoop.without_import_warnings() do
            ReactantPythonCallExt.warn()
            @warn "Failed to import a driver"
        end
    end
end

@testset "the variables that Enzyme.jl is given share no memory, and are all floats" begin
    x = [1.0, 2.0]
    own = HotLoop.own_variables("x", (; a = x, b = Any[x, view(x, 1:1)], c = (fill(3.0f0), 4.0)))
    @test own == (; a = x, b = [x, [1.0]], c = (3.0f0, 4.0))
    @test own.a !== x && own.a !== own.b[1] && own.b isa Vector{Vector{Float64}}
    @test_throws "x.ids holds Int64" HotLoop.own_variables("x", (; x, ids = [1, 2]))
end

@testset "Enzyme.jl" begin
    imported("Enzyme") && include("ext/with_enzyme.jl")
end

@testset "Reactant.jl" begin
    imported("Reactant") && include("ext/with_reactant.jl")
end
