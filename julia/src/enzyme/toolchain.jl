# Where Enzyme lives on this machine. The Python package uses the same folders and installer.

"The release of the `enzyme-ad` wheel that differentiates every program."
const ENZYME_VERSION = "0.0.16"

"""
    cache_folder() -> String

The folder for Enzyme and for cached derivatives: `HOTLOOP_CACHE`, or `hotloop` in the user's cache
folder. It may not exist yet.
"""
function cache_folder()::String
    chosen = get(ENV, "HOTLOOP_CACHE", "")
    isempty(chosen) || return abspath(expanduser(chosen))
    base = get(ENV, "XDG_CACHE_HOME", "")
    isabspath(base) || (base = joinpath(homedir(), Sys.isapple() ? "Library/Caches" : ".cache"))
    return joinpath(base, "hotloop")
end

"""
    enzyme_toolchain() -> (; python, library)

A Python 3.11 executable and the path of Enzyme's `enzyme_call.so`, installed on first use.
"""
function enzyme_toolchain()::@NamedTuple{python::String, library::String}
    platform = "$(lowercase(string(Sys.KERNEL)))-$(Sys.ARCH)"
    folder = joinpath(cache_folder(), platform, "enzyme-$ENZYME_VERSION")
    python, library = joinpath(folder, "python"), joinpath(folder, "enzyme_call.so")
    isfile(python) && isfile(library) || keeping_sigchld(() -> install_enzyme(folder))
    return (; python = realpath(python), library)
end

function install_enzyme(folder::String)
    script = joinpath(pkgdir(@__MODULE__), "deps", "install.py")
    command = `$(installer_python()) $script enzyme $folder $ENZYME_VERSION`
    println(stderr, "HotLoop: installing Enzyme $ENZYME_VERSION in $folder")
    success(pipeline(command; stdin = devnull, stdout = stderr, stderr)) && return nothing
    throw(HotLoopError("Enzyme could not be installed in $folder. The reason is printed above."))
end

# 3.11 comes first, since any other Python has to install a private 3.11.
function installer_python()
    check = "import pip, sys; sys.exit(sys.version_info < (3, 8))"
    for name in ("python3.11", "python3", "python")
        python = Sys.which(name)
        python !== nothing && success(`$python -c $check`) && return python
    end
    message = """
    Enzyme comes as a Python wheel, and there is no Python 3.8 or later with pip on PATH to \
    install it. Install one, or point HOTLOOP_CACHE at a folder that already holds Enzyme."""
    throw(HotLoopError(message))
end

const CHILD_LOCK = ReentrantLock()

"""
    keeping_sigchld(f)

Call `f`, which runs child processes to their end, then restore the SIGCHLD handler. libuv resets it
when its last child exits, which would silence the handler of a Python that hosts Julia.
"""
function keeping_sigchld(f)
    Sys.islinux() || return f() # Elsewhere libuv does not use the signal.
    sigchld, action = 17, zeros(UInt, 32)
    @lock CHILD_LOCK begin
        @ccall sigaction(sigchld::Cint, C_NULL::Ptr{UInt}, action::Ptr{UInt})::Cint
        try
            return f()
        finally
            # The handler comes first in the structure. If one is still set, another child lives.
            now = zeros(UInt, 32)
            @ccall sigaction(sigchld::Cint, C_NULL::Ptr{UInt}, now::Ptr{UInt})::Cint
            now[1] == 0 &&
                @ccall sigaction(sigchld::Cint, action::Ptr{UInt}, C_NULL::Ptr{UInt})::Cint
        end
    end
end
