# The package extensions, wherever their packages are installed.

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

@testset "Enzyme.jl is asked only for what can't be traced" begin
    asked = Any[]
    function by(f, args...; backend = :auto)
        # This only notes what it is given. `with_enzyme.jl` tests the gradients of the real one.
        note(_, xs) = (push!(asked, xs); (0.0, xs))
        return Base.with_logger(Base.NullLogger()) do
            HotLoop.gradient_by(note, f, HotLoop.Tracer.Arguments(args), backend)
        end
    end
    branching(x) = x > 0 ? x : -x
    @test by(abs2, 3.0) == (9, 6) && isempty(asked)
    test_refused(() -> by(branching, 3.0; backend = :trace), "`ifelse`")
    test_refused(() -> by(x -> branching(x) * gradient(abs2, x), 3.0), "nested")
    test_refused(() -> by(x -> gradient(abs2, x), 3.0; backend = :enzyme), "nested")
    @test isempty(asked)

    rng = CounterRNG(1)
    by(x -> branching(x * rand(rng)), 3.0)
    @test asked == [(3.0,)] && rng.words == CounterRNG(1).words

    x = [1.0, 2.0]
    by(p -> sum(p.a), (; a = x, b = Any[x, view(x, 1:1)], c = fill(3.0f0)); backend = :enzyme)
    (own,) = asked[end]
    @test own == (; a = x, b = [x, [1.0]], c = 3.0f0) && own.a !== x && own.a !== own.b[1]
end

@testset "DifferentiationInterface.jl" begin
    imported("DifferentiationInterface") && include("ext/with_differentiation_interface.jl")
end

@testset "Optimisers.jl" begin
    imported("Optimisers") && include("ext/with_optimisers.jl")
end

@testset "Enzyme.jl" begin
    imported("Enzyme") && include("ext/with_enzyme.jl")
end

@testset "Reactant.jl" begin
    imported("Reactant") && include("ext/with_reactant.jl")
end
