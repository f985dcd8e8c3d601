# Where a step's time goes.

"What a kernel does, and on what size."
function describe(@nospecialize(kernel::Kernel))
    return lowercase(replace(String(nameof(typeof(kernel))), r"(?<=.)(?=[A-Z])" => " ")), ""
end

describe(::Verdict) = "checks", ""
describe(kernel::Copy) = "copy", string(kernel.count)
describe(kernel::Gather) = "gather", "rows of $(kernel.rows)"
describe(kernel::Scatter) = "scatter", "$(kernel.count) rows of $(kernel.rows)"
describe(kernel::Reduce) = "reduction", "$(kernel.count) terms, $(kernel.inner) abreast"

function describe(kernel::Map)
    names = unique!(String[String(ROUTINES[op.code].op) for op in kernel.ops if op.code > 0])
    reduces = any(op -> is_reduction(op.code), kernel.ops)
    kind = "descend" in names ? "optimiser" : reduces ? "row-wise" : "elementwise"
    size = reduces ? "$(kernel.columns)×$(kernel.rows)" : string(kernel.rows * kernel.columns)
    return kind, "$size: $(join(names, " "))"
end

describe(kernel::Transpose) = "copy", "$(prod(kernel.walk.dims)), transposed"
describe(kernel::WindowMaximum) = "pooling", "$(kernel.columns) planes of $(kernel.pixels)"
describe(kernel::Unpool) = "pooling", "gradient, planes of $(kernel.pixels)"

function describe(kernel::Convolution)
    terms = maximum(pass -> length(pass.terms), kernel.passes)
    return "convolution", "$(kernel.groups * kernel.channels) channels of $terms terms"
end

function describe(kernel::Correlation)
    channels = kernel.groups * kernel.channels
    return "convolution", "gradient of $channels filters of $(length(kernel.outputs)) weights"
end

function describe(kernel::Union{TiledProduct, DotProduct})
    f = kernel.factors
    size = "$(f.batches > 1 ? "$(f.batches) of " : "")$(f.n)×$(f.k) by $(f.k)×$(f.m)"
    extras = ["add", "relu", "gate"][[f.start !== nothing, f.relu, f.gate !== nothing]]
    return "product", join(String[size; extras], ", ")
end

function describe(kernel::CountedLoop)
    steps = Tuple{String, String}[describe(call.kernel) for call in kernel.calls]
    parts = String["$name $detail" for (name, detail) in steps if name == "product"]
    for name in unique(String[name for (name, _) in steps if name != "product"])
        push!(parts, "$(count(step -> step[1] == name, steps)) $name")
    end
    slices = kernel.slices > 1 ? " on each of $(kernel.slices) slices" : ""
    return "loop", "$(kernel.count) times$slices: $(join(parts, "; "))"
end

@noinline function perform_timed(
    kernels::Kernels,
    job::Job,
    lane::Lane,
    times::Matrix{Int32},
)::Nothing
    before, frame = time_ns(), lane.frame
    for (i, call) in enumerate(job.calls)
        holds(call.conditions, frame) || continue
        perform_common(kernels, call, lane)
        after = time_ns()
        times[i, frame.step + 1], before = min(after - before, typemax(Int32)), after
    end
    return nothing
end

"One call of a kernel: its nanoseconds on each step, which are 0 where it was skipped."
struct Timing
    operation::String
    detail::String
    lane::Int
    nanoseconds::Vector{Int32}
end

"""
    profile(plan, addresses, steps) -> (timings, progress, seconds)

Take up to `steps` steps on all of the plan's lanes, timing every call. It stops early at a failed
check, or after about a second.
"""
function profile(plan::Plan, addresses::Ptr{Ptr{UInt8}}, steps::Int)
    work = Workspace(plan)
    precompile(perform_timed, (typeof(plan.kernels), Job, Lane, Matrix{Int32}))
    for lane in work.lanes, job in lane.jobs
        push!(lane.times, zeros(Int32, length(job.calls), steps))
    end
    start = time_ns()
    progress = undisturbed(plan, work) do
        take_steps(plan, work, addresses, 0, steps, start + 10^9)
    end
    seconds, timings = (time_ns() - start) / 1.0e9, Timing[]
    for (index, lane) in enumerate(work.lanes), (job, times) in zip(lane.jobs, lane.times)
        for (i, call) in enumerate(job.calls)
            push!(timings, Timing(describe(call.kernel)..., index, times[i, 1:(progress.done)]))
        end
    end
    return timings, progress, seconds
end
