# The result of planning: each lane's kernel calls, cut into jobs where lanes must synchronise, and
# the memory and progress counters that one run of them needs.

"One call of a kernel on its units `from` up to `to`. It is skipped unless all `conditions` hold."
mutable struct KernelCall
    const kernel::Kernel
    const from::Int
    const to::Int
    # The pieces that idle threads may help with, or 1.
    const pieces::Int
    const conditions::Vector{Condition}
end

"Calls that a lane runs without a pause, once each other lane has finished its number of `jobs`."
mutable struct Job
    const waits::Vector{@NamedTuple{lane::Int, jobs::Int}}
    const calls::Vector{KernelCall}
end

"Selects the kernels of one vector width, by dispatch."
struct Kernels{W} end

"Cut each lane where it waits for another, or another waits for it."
function jobs_of(parts::Vector{Part})::Vector{Vector{Job}}
    count = maximum(part -> part.lane, parts; init = 1)
    position = Dict{Part, Int}(part => i for (i, part) in enumerate(parts))
    seen, waits, awaited = zeros(Int, count, count), Dict{Part, Vector{Part}}(), Set{Part}()
    for part in parts
        latest = zeros(Int, count)
        for input in keys(part.inputs)
            latest[input.lane] = max(latest[input.lane], position[input])
        end
        # A lane runs in order, so it is enough to wait once for each other lane's latest input.
        ahead = filter(lane -> lane != part.lane && latest[lane] > seen[lane, part.lane], 1:count)
        seen[ahead, part.lane] = latest[ahead]
        waits[part] = parts[latest[ahead]]
        union!(awaited, waits[part])
    end
    lanes, job_of, closed = Vector{Job}[Job[] for _ in 1:count], Dict{Part, Int}(), trues(count)
    # Calls with equal conditions share one list, which then stays in the cache.
    conditions = Dict{Vector{Condition}, Vector{Condition}}()
    for part in parts
        lane, instruction = lanes[part.lane], part.instruction
        if closed[part.lane] || !isempty(waits[part])
            jobs = [(lane = input.lane, jobs = job_of[input]) for input in waits[part]]
            push!(lane, Job(jobs, KernelCall[]))
        end
        pieces = count > 1 ? piece_count(part) : 1
        shared = get!(conditions, instruction.conditions, instruction.conditions)
        push!(lane[end].calls, KernelCall(instruction.kernel, part.from, part.to, pieces, shared))
        job_of[part], closed[part.lane] = length(lane), part in awaited
    end
    foreach(lane -> isempty(lane) && push!(lane, Job([], KernelCall[])), lanes)
    return lanes
end

"""
A lane of one run. `progress` is `step << STEP_SHIFT + 2 * jobs done`, plus 1 while a job is
running. It only grows, so a thread that acts on an old reading of it fails to claim anything.
"""
mutable struct Lane
    const jobs::Vector{Job}
    const frame::Frame
    # While profiling: the nanoseconds that each call of each job has taken, for each step.
    const times::Vector{Matrix{Int32}}
    # The padding keeps `progress` on a cache line of its own.
    const before::NTuple{8, Int}
    @atomic progress::Int
    const after::NTuple{8, Int}
    # The call being shared, which of its pieces are unclaimed, and how many are not yet done.
    shared::Union{KernelCall, Nothing}
    # A number that no other sharing in the workspace has.
    serial::Int
    @atomic unclaimed::Int
    @atomic unfinished::Int
    const last::NTuple{8, Int}
end

const STEP_SHIFT = 24

"The memory and the progress of one run. A plan keeps them for the next."
mutable struct Workspace
    const memory::Vector{UInt8}
    const bases::Vector{Ptr{UInt8}}
    # The same, with the two buffers of each double-buffered state exchanged.
    const swapped::Vector{Ptr{UInt8}}
    const lanes::Vector{Lane}
    # Lanes whose own thread has not been keeping up.
    const neglected::Vector{Bool}
    const kernels::Kernels
    # What each thread helps other lanes with. Its own lane's frame may be in use by the caller's.
    const helpers::Vector{Frame}
    # Which of the two the released step uses.
    current::Ptr{Ptr{UInt8}}
    "What a lane's count of steps must be less by, to give the step within the run."
    origin::Int
    "How many steps the lanes may have done."
    @atomic released::Int
    # The workspace of the plan's `solo`, and what chooses between the two.
    const solo::Union{Workspace, Nothing}
    const pacer::Pacer
end

"A program made ready to run. Any number of threads may run it at once."
struct Plan
    lanes::Vector{Vector{Job}}
    kernels::Kernels
    ports::Int
    arena_bytes::Int
    scratch_bytes::Int
    constants::Vector{UInt8}
    verdict::Union{Address, Nothing}
    shadows::Vector{Shadow}
    "Estimated nanoseconds for a step on one thread."
    cost::Float64
    "The same program for one thread, if its step is so short that one thread may be the faster."
    solo::Union{Plan, Nothing}
    "Estimated nanoseconds of all steps so far, until its loops are compiled."
    heat::Threads.Atomic{Int}
    idle::Vector{Workspace}
    lock::Threads.SpinLock
end

"""
False while the planner is precompiled without optimisation. Plans then leave out the kernels and
the search for a schedule, which would be many times slower so.
"""
const IS_OPTIMISING = Ref(true)

function compile_kernels(types::Vector{DataType}, width::Int)::Nothing
    for type in types
        precompile(perform, (type, KernelCall, Frame))
        precompile(perform_piece, (type, KernelCall, Frame, Piece))
    end
    precompile(perform_all, (Kernels{width}, Job, Lane))
    return nothing
end

"""
    Plan(program; threads, width)

Plan a program that has no underived gradients, for at most `threads` threads and for vectors of
`width` Float32s. Rounding depends on `width` and the processor, and never on `threads`.
"""
function Plan(program::Program; threads::Int = default_threads(), width::Int = native_width())
    width in WIDTHS || throw(HotLoopError("width is $width, but it must be one of $WIDTHS."))
    1 <= threads <= MAX_THREADS ||
        throw(HotLoopError("threads is $threads, but it must be from 1 to $MAX_THREADS."))
    code = compile_step(program, width)
    parts = IS_OPTIMISING[] ?
        apart(best_schedule, code.instructions, threads_allowed() ? threads : 1)::Vector{Part} :
        depth_first(code.instructions)
    arena_bytes = lay_out_arena!(parts, code.pinned)
    needed = arena_bytes + shadow_bytes(code.shadows)
    if needed > memory_limit()
        message = "The program needs $(Base.format_bytes(needed)) to work in"
        throw(HotLoopError("$message, which is more than this machine has."))
    end
    foreach(instruction -> settle!(instruction.kernel), code.instructions)
    # Kernels are compiled now, and not in the middle of a step on some other thread.
    types = unique(DataType[typeof(instruction.kernel) for instruction in code.instructions])
    IS_OPTIMISING[] && compile_kernels(types, width)
    most_scratch = maximum(i -> scratch_bytes(i.kernel)::Int, code.instructions; init = 0)
    scratch = round_up(most_scratch, CACHE_LINE)
    # Buffers that now share a block of the arena add dependencies.
    lanes = jobs_of(find_inputs!(parts))
    paced = length(lanes) > 1 && is_short(serial_cost(code.instructions))
    return Plan(
        lanes,
        Kernels{width}(),
        length(program.ports),
        arena_bytes,
        scratch,
        code.constants,
        code.verdict,
        code.shadows,
        serial_cost(code.instructions),
        paced ? Plan(program; threads = 1, width) : nothing,
        Threads.Atomic{Int}(0),
        Workspace[],
        Threads.SpinLock(),
    )
end

# The gap keeps shadows whose size is a power of two out of each other's cache sets.
function shadow_bytes(shadow::Shadow)::Int
    return round_up(shadow.bytes, CACHE_LINE) + 5CACHE_LINE * (shadow.bytes >= 1024)
end
shadow_bytes(shadows::Vector{Shadow})::Int = sum(shadow_bytes, shadows; init = 0)

function Lane(jobs::Vector{Job}, frame::Frame, index::Int)
    return Lane(jobs, frame, [], PADDING, 0, PADDING, nothing, index, 0, 0, PADDING)
end

function Workspace(plan::Plan)
    count = length(plan.lanes)
    used = CACHE_LINE + plan.arena_bytes + 2count * plan.scratch_bytes
    memory, start = aligned_memory(used + shadow_bytes(plan.shadows))
    bases = fill(Ptr{UInt8}(C_NULL), port_slot(plan.ports))
    bases[LAST_STEP_SLOT], bases[ARENA_SLOT] = start, start + CACHE_LINE
    bases[CONSTANT_SLOT] = pointer(plan.constants)
    for shadow in plan.shadows
        push!(bases, start + used)
        used += shadow_bytes(shadow)
    end
    scratch = bases[ARENA_SLOT] + plan.arena_bytes
    frames = Frame[Frame(scratch + i * plan.scratch_bytes) for i in 0:(2count - 1)]
    lanes = Lane[Lane(jobs, frames[i], i) for (i, jobs) in enumerate(plan.lanes)]
    helpers, neglected = frames[(count + 1):end], fill(false, count)
    return Workspace(
        memory,
        bases,
        copy(bases),
        lanes,
        neglected,
        plan.kernels,
        helpers,
        C_NULL,
        0,
        0,
        plan.solo === nothing ? nothing : Workspace(plan.solo),
        Pacer(),
    )
end
