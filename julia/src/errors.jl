"Something could not be traced, differentiated or run. The message says what to do."
struct HotLoopError <: Exception
    message::String
end

Base.showerror(io::IO, error::HotLoopError) = print(io, "HotLoopError: ", error.message)

"""
A [`check`](@ref) failed. `step` counts from 1 within the call. That step stored nothing, and the
steps before it stand.
"""
struct CheckError <: Exception
    message::String
    step::Int
end

function Base.showerror(io::IO, error::CheckError)
    return print(io, "CheckError: ", error.message, " (step ", error.step, ")")
end
