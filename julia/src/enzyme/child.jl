# Enzyme's own algebraic optimiser is left out: it brings in operations that no back end here needs.
const ENZYME_PIPELINE = "inline,enzyme{postpasses=\"arith-raise{stablehlo=true},canonicalize,cse," *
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
Run `child` on `request`, and return the process, its output and its errors. `run` with buffers
would throw if the child ended before reading, and on Julia 1.10 may return before they are filled.
"""
function converse(child::Cmd, request::String)::Tuple{Base.Process, String, String}
    input, output, errors = Pipe(), Pipe(), Pipe()
    process = run(pipeline(child; stdin = input, stdout = output, stderr = errors); wait = false)
    foreach(close, (input.out, output.in, errors.in))
    reply, log = @async(read(output, String)), @async(read(errors, String))
    try
        write(input, request)
    catch error
        error isa Base.IOError || rethrow()
    finally
        close(input.in)
    end
    wait(process)
    return process, fetch(reply), fetch(log)
end

"""
Have Enzyme replace each `enzyme.autodiff` call in `modules` by its derivative.

It runs in a child process, since an operation that it can't differentiate may end the process. The
child has its own process group, so that a terminal's Ctrl-C is not mistaken for such a crash.
"""
function run_enzyme(modules::Vector{String}, command::Cmd = enzyme_command())::Vector{String}
    request = join(String[text * '\0' for text in modules])
    child = Cmd(command; ignorestatus = true, detach = true)
    process, reply, log = try
        keeping_sigchld(() -> converse(child, request))
    catch error
        error isa Base.IOError || rethrow()
        throw(HotLoopError("Enzyme could not be run: $(error.msg)"))
    end
    derived = String.(split(reply, '\0')[1:(end - 1)])
    # A pass that fails may say nothing, and return the module as it was.
    if !success(process) || length(derived) != length(modules) || any(contains("enzyme."), derived)
        ending = process.termsignal != 0 ?
            "crashed with signal $(process.termsignal)" :
            "could not differentiate the function"
        throw(HotLoopError(rstrip("Enzyme $ending.\n$(last(log, 2000))")))
    end
    return derived
end
