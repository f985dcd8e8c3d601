# Finding the extension that talks to Reactant.jl.

const REACTANT = Base.PkgId(Base.UUID("3c362404-f566-11ee-1572-e11a4b42c853"), "Reactant")

reactant_extension() = Base.get_extension(@__MODULE__, :HotLoopReactantExt)

"Have Reactant differentiate and compile `recorded` for `device`, by default its own choice."
function reactant_plan(recorded::Program, @nospecialize(device))::ReactantPlan
    if !(device in (nothing, :cpu, :cuda))
        throw(HotLoopError("device is $(repr(device)), but it must be :cpu or :cuda."))
    end
    extension = reactant_extension()
    if extension === nothing
        advice = "Add it to your environment, and run `import Reactant` first."
        throw(HotLoopError("backend = :reactant needs Reactant.jl. $advice"))
    end
    executable = Base.invokelatest(getglobal, extension, :executable)
    compiler(text, examples) = Base.invokelatest(executable, text, examples, device)
    return ReactantPlan(compiler, recorded)
end

const Logs = Base.CoreLogging

"Passes on every message but those of Reactant's Python extension about a failed import."
struct WithoutImportWarnings <: Logs.AbstractLogger
    parent::Logs.AbstractLogger
end

Logs.min_enabled_level(logger::WithoutImportWarnings) = Logs.min_enabled_level(logger.parent)
Logs.catch_exceptions(logger::WithoutImportWarnings) = Logs.catch_exceptions(logger.parent)
Logs.shouldlog(logger::WithoutImportWarnings, args...) = Logs.shouldlog(logger.parent, args...)

function Logs.handle_message(logger::WithoutImportWarnings, level, text, from, args...; options...)
    is_theirs = from isa Module && nameof(from) === :ReactantPythonCallExt
    is_theirs && startswith(string(text), "Failed to import") && return nothing
    return Logs.handle_message(logger.parent, level, text, from, args...; options...)
end

"""
Call `f`, which loads Reactant. Its Python extension warns, with a backtrace each, if Python has
no JAX or no TensorFlow. HotLoop's programs need neither.
"""
without_import_warnings(f) = Logs.with_logger(f, WithoutImportWarnings(Logs.current_logger()))

"""
Load Reactant.jl for Python. The caller holds the GIL, which Reactant's PythonCall extension needs.
"""
function load_reactant()::Nothing
    reactant_extension() === nothing || return nothing
    if Base.locate_package(REACTANT) === nothing
        throw(HotLoopError(
            "backend=\"reactant\" needs Reactant.jl, which is not in the Julia environment " *
                "$(Base.active_project()). Add it and PythonCall.jl to an environment of your " *
                "own, and name that in PYTHON_JULIACALL_PROJECT.",
        ))
    end
    @lock DEVICE_LOCK begin
        # The child that compiles the extension must find this very build of HotLoop, which Python
        # keeps in a depot of its own: `depot/compiled/v1.x/HotLoop/file`.
        compiled = Base.pkgorigins[Base.PkgId(@__MODULE__)].cachepath
        depot = compiled === nothing ? nothing : dirname(dirname(dirname(dirname(compiled))))
        depot === nothing || depot in DEPOT_PATH || push!(DEPOT_PATH, depot)
        # By default Reactant takes three quarters of the GPU's memory, which a simulator may share.
        name = "XLA_REACTANT_GPU_PREALLOCATE"
        keeping_sigchld() do
            withenv(name => get(ENV, name, "false")) do
                without_import_warnings(() -> Base.require(REACTANT))
            end
        end
    end
    reactant_extension() === nothing || return nothing
    throw(HotLoopError("HotLoop's extension for Reactant.jl failed to load. Julia printed why."))
end
