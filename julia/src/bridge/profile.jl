"A call's nanoseconds in a typical step. The median keeps out the times that a thread was interrupted."
function typical_nanoseconds(timing::Engine.Timing)::Float64
    taken = sort!(filter(>(0), timing.nanoseconds))
    isempty(taken) && return 0
    return taken[cld(length(taken), 2)] * length(taken) / length(timing.nanoseconds)
end

function profile(plan::Engine.Plan, addresses::Ptr{Ptr{UInt8}}, steps::Int)::Options
    timings, progress, seconds = Engine.profile(plan, addresses, steps)
    return Options(
        "steps" => progress.done,
        "failed" => progress.failed,
        "seconds" => seconds,
        "operations" => String[timing.operation for timing in timings],
        "details" => String[timing.detail for timing in timings],
        "threads" => Int[timing.lane for timing in timings],
        "nanoseconds" => Float64[typical_nanoseconds(timing) for timing in timings]
    )
end
