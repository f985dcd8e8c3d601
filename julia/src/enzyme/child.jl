# Enzyme's own algebraic optimiser is left out: it brings in operations that no back end here needs.
const ENZYME_PIPELINE =
    "inline,enzyme{postpasses=\"arith-raise{stablehlo=true},canonicalize,cse," *
    "remove-unnecessary-enzyme-ops,enzyme-simplify-math,canonicalize,cse\"}," *
    "inline,canonicalize,cse,symbol-dce,strip-debuginfo"

const ENZYME_SCRIPT_PATH = joinpath(dirname(dirname(@__DIR__)), "deps", "differentiate.py")
include_dependency(ENZYME_SCRIPT_PATH)
const ENZYME_SCRIPT = read(ENZYME_SCRIPT_PATH, String)

function enzyme_command()::Cmd
    python, library = enzyme_toolchain()
    return `$python -I -S -c $ENZYME_SCRIPT $library $ENZYME_PIPELINE`
end

"""
Have Enzyme replace each `enzyme.autodiff` call in `modules` by its derivative.

It runs in a child process, since an operation that it can't differentiate may end the process. The
child has its own process group, so that a terminal's Ctrl-C is not mistaken for such a crash.
"""
function run_enzyme(modules::Vector{String}, command::Cmd = enzyme_command())::Vector{String}
    request = IOBuffer(join(String[text * '\0' for text in modules]))
    reply, log = IOBuffer(), IOBuffer()
    child = Cmd(command; ignorestatus = true, detach = true)
    process = try
        keeping_sigchld(() -> run(pipeline(child; stdin = request, stdout = reply, stderr = log)))
    catch error
        error isa Base.IOError || rethrow()
        throw(HotLoopError("Enzyme could not be run: $(error.msg)"))
    end
    derived = String.(split(String(take!(reply)), '\0')[1:(end-1)])
    # A pass that fails may say nothing, and return the module as it was.
    if !success(process) || length(derived) != length(modules) || any(contains("enzyme."), derived)
        ending =
            process.termsignal != 0 ? "crashed with signal $(process.termsignal)" :
            "could not differentiate the function"
        throw(HotLoopError(rstrip("Enzyme $ending.\n$(last(String(take!(log)), 2000))")))
    end
    return derived
end
