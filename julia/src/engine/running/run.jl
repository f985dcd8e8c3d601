# The dynamic dispatch of a call. Its arguments are all heap objects, so nothing is boxed.
@noinline function perform(kernel::Kernel, call::KernelCall, frame::Frame)::Nothing
    frame.continues, frame.shared = false, -1
    return execute(kernel, frame, call.from, call.to)
end

function holds(conditions::Vector{Condition}, frame::Frame)::Bool
    for condition in conditions
        # A flag that was itself skipped holds any byte.
        (unsafe_load(locate(UInt8, frame, condition.address)) != 0) == condition.expected ||
            return false
    end
    return true
end

"The kernels that most calls are of. They are tested for, which saves dynamic dispatch."
common_kernels(W::Int) = (
    Map{W},
    Copy{Int32, W},
    TiledProduct{Float32, W},
    DotProduct{Float32, W},
    Reduce{Float32, W, typeof(+), false},
    Reduce{Float32, W, typeof(+), true},
)

@generated function perform_common(::Kernels{W}, call::KernelCall, lane::Lane) where {W}
    cases = (:(kernel isa $K && return perform(kernel, call, frame)) for K in common_kernels(W))
    return quote
        $(Expr(:meta, :inline))
        call.pieces > 1 && return perform_shared(call, lane)
        kernel, frame = call.kernel, lane.frame
        $(cases...)
        return perform(Base.inferencebarrier(kernel), call, frame)
    end
end

@noinline function perform_all(kernels::Kernels, job::Job, lane::Lane)::Nothing
    for call in job.calls
        holds(call.conditions, lane.frame) && perform_common(kernels, call, lane)
    end
    return nothing
end

"Run a lane's next job, if it is ready and no other thread has it."
function advance!(work::Workspace, index::Int)::Bool
    lane = work.lanes[index]
    progress = @atomic :acquire lane.progress
    step = progress >> STEP_SHIFT
    iseven(progress) && step < (@atomic :acquire work.released) || return false
    start = step << STEP_SHIFT
    number = (progress - start) >> 1 + 1
    job = lane.jobs[number]
    for wait in job.waits
        (@atomic :acquire work.lanes[wait.lane].progress) >= start + 2wait.jobs || return false
    end
    (@atomicreplace lane.progress progress => progress + 1).success || return false
    lane.frame.step, lane.frame.bases = step - work.origin, work.current
    if isempty(lane.times)
        perform_all(Base.inferencebarrier(work.kernels), job, lane)
    else
        perform_timed(Base.inferencebarrier(work.kernels), job, lane, lane.times[number])
    end
    @atomic :release lane.progress = number == length(lane.jobs) ?
        (step + 1) << STEP_SHIFT :
        progress + 2
    return true
end

"How long a ready job waits for its own thread before the caller's takes it."
const PATIENCE_NANOSECONDS = 3_000

"""
Run the first lane until all have finished the released step. When it has to wait, it takes over
jobs that other threads have left, so a step never depends on a thread that is asleep or
descheduled.
"""
function finish_step!(work::Workspace, alone::Bool)::Nothing
    goal = (@atomic :monotonic work.released) << STEP_SHIFT
    since = moved = UInt64(0)
    seen = 0
    while true
        while advance!(work, 1)
            since = UInt64(0)
        end
        total = sum(lane -> (@atomic :acquire lane.progress), work.lanes)
        total == goal * length(work.lanes) && return nothing
        now = time_ns()
        since == 0 && (since = moved = now)
        # Patience starts anew with each move, or a thread would lose its next job as it ends one.
        total == seen || ((seen, moved) = (total, now))
        for index in 2:length(work.lanes)
            if isodd(@atomic :monotonic work.lanes[index].progress)
                work.neglected[index] && (work.neglected[index] = false)
            elseif (alone || work.neglected[index] || now - moved > PATIENCE_NANOSECONDS) &&
                    advance!(work, index)
                work.neglected[index], since = true, UInt64(0)
            end
        end
        since == 0 || (help!(work, 1) ? (since = UInt64(0)) : idle(now - since))
    end
end

"How far a run has got: the steps done, and the number of the check that stopped it, or 0."
struct Progress
    done::Int
    failed::Int
end

"How long `run_steps` keeps control, so that a caller can be interrupted between steps."
const SLICE_NANOSECONDS = 50_000_000

function bind!(plan::Plan, work::Workspace, addresses::Ptr{Ptr{UInt8}})::Nothing
    (; bases, swapped) = work
    for port in 1:plan.ports
        # Writing only what changed leaves the tables in the other cores' caches.
        address, slot = unsafe_load(addresses, port), port_slot(port)
        bases[slot] == address || (bases[slot] = swapped[slot] = address)
    end
    for (; slot, home) in plan.shadows
        swapped[home] == bases[slot] ||
            ((swapped[home], swapped[slot]) = (bases[slot], bases[home]))
    end
    return nothing
end

"Copy each double-buffered state from its second buffer back to the caller's memory."
function bring_home!(plan::Plan, bases::Vector{Ptr{UInt8}})::Nothing
    for (; slot, home, bytes) in plan.shadows
        unsafe_copyto!(bases[home], bases[slot], bytes)
    end
    return nothing
end

"Take steps, at least one, until the time is past `deadline`."
function take_steps(
    plan::Plan,
    work::Workspace,
    addresses::Ptr{Ptr{UInt8}},
    done::Int,
    total::Int,
    deadline::UInt64,
)::Progress
    bind!(plan, work, addresses)
    alone, verdict, flags = !enlist_workers(work), plan.verdict, work.bases[LAST_STEP_SLOT]
    work.origin = (@atomic :monotonic work.released) - done
    away, failed, first = false, 0, done
    while done < total
        is_last = done + 1 == total
        copies = is_last && !away
        # Writing only what changed leaves the flags in the other cores' caches.
        for (offset, value) in (
                IS_FIRST => done == first,
                IS_LAST => is_last,
                COPIES_HOME => copies,
            )
            unsafe_load(flags + offset) == value || unsafe_store!(flags + offset, value)
        end
        work.current = pointer(away ? work.swapped : work.bases)
        @atomic :release work.released = work.origin + done + 1
        finish_step!(work, alone)
        failed = verdict === nothing ? 0 : unsafe_load(locate(Int64, work.lanes[1].frame, verdict))
        failed == 0 || break
        done += 1
        away = !away && !copies
        # A short step is cheaper than bringing the shadows home.
        time_ns() < deadline + away * SHORT_NANOSECONDS || break
    end
    alone || dismiss_workers()
    away && bring_home!(plan, work.bases)
    return Progress(done, failed)
end

"Take steps for one slice of time, on all lanes or on one thread as the pacer says."
function run_slice(
    plan::Plan,
    work::Workspace,
    addresses::Ptr{Ptr{UInt8}},
    done::Int,
    total::Int,
)::Progress
    now, pacer, solo = time_ns(), work.pacer, plan.solo
    deadline = now + SLICE_NANOSECONDS
    solo === nothing && return take_steps(plan, work, addresses, done, total, deadline)
    while true
        way, space = pacer.alone ? (solo, work.solo::Workspace) : (plan, work)
        progress = take_steps(way, space, addresses, done, total, now + max(0, time_left(pacer)))
        before, now = now, time_ns()
        note!(pacer, progress.done - done, (now - before) % Int)
        done = progress.done
        done < total && progress.failed == 0 && now < deadline || return progress
    end
end

"""
    run_steps(plan, addresses, done, total) -> Progress

Carry on with a run of `total` steps of which `done` are done, for about 50 ms or one step at most.
`addresses` has one entry for each of the program's ports: per-step ones point at the run's first
step.
"""
function run_steps(plan::Plan, addresses::Ptr{Ptr{UInt8}}, done::Int, total::Int)::Progress
    is_due(plan) && compile_loops!(plan)
    spare = @lock plan.lock (isempty(plan.idle) ? nothing : pop!(plan.idle))
    work = spare === nothing ? Workspace(plan) : spare
    progress = undisturbed(() -> run_slice(plan, work, addresses, done, total), plan, work)
    @lock plan.lock push!(plan.idle, work)
    warm!(plan, progress.done - done)
    return progress
end

"Call `f` with the memory kept alive, interrupts held back and subnormal numbers flushed to zero."
@inline function undisturbed(f::F, plan::Plan, work::Workspace)::Progress where {F}
    # Subnormal numbers are slow, and an optimiser's decaying averages are full of them.
    callers_mode = get_zero_subnormals()
    Base.sigatomic_begin()
    set_zero_subnormals(true)
    progress = GC.@preserve plan work f()
    set_zero_subnormals(callers_mode)
    Base.sigatomic_end()
    return progress
end
