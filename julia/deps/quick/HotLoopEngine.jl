# The engine's common kernels, fully optimised, for a HotLoop that was compiled without workloads.
module HotLoopEngine

using HotLoop: HotLoop

"""
Load `HotLoopPlanner`. Julia refuses an image that is less optimised than the session, so the
session claims for that moment to have been started with `-O0 -g0`.
"""
function load_planner()::Nothing
    options = Ptr{Int8}(cglobal(:jl_options))
    level = options + fieldoffset(Base.JLOptions, Base.fieldindex(Base.JLOptions, :opt_level))
    debug = options + fieldoffset(Base.JLOptions, Base.fieldindex(Base.JLOptions, :debug_level))
    before = unsafe_load(level), unsafe_load(debug)
    try
        unsafe_store!(level, 0)
        unsafe_store!(debug, 0)
        HotLoop.apart(Base.require, Main, :HotLoopPlanner)
    finally
        unsafe_store!(level, before[1])
        unsafe_store!(debug, before[2])
    end
    return nothing
end

const REPLY = Ref("")

"Run Julia code on the calling thread. It must catch its own errors, and give a `String`."
function evaluate(code::Cstring)::Cstring
    REPLY[] = Base.invokelatest(include_string, Main, unsafe_string(code))::String
    return Cstring(pointer(REPLY[]))
end

"Load the planner, and list HotLoop's C functions with `evaluate`, by which juliacall can join."
function exports()::String
    load_planner()
    address = UInt(@cfunction(evaluate, Cstring, (Cstring,)))
    return string(Base.invokelatest(HotLoop.Bridge.exports)::String, ",evaluate=", address)
end

precompile(exports, ())
precompile(evaluate, (Cstring,))
HotLoop.run_workloads(HotLoop.rehearse_engine)

end
