# The engine's threads. They are the operating system's, not Julia's, so their number doesn't depend
# on how Julia was started, and they never hold up the caller's tasks.

"How long a thread looks for work before it sleeps."
const SPIN_NANOSECONDS = 200_000

mutable struct Worker
    const lane::Int
    const semaphore::Ptr{Cvoid}
    @atomic asleep::Bool
end

"One run at a time has the workers. Another, meanwhile, does all its lanes on its own thread."
mutable struct Pool
    const workers::Vector{Worker}
    @atomic work::Union{Workspace, Nothing}
end

const POOL = Pool(Worker[], nothing)

"Spend a moment without work. After a while, offer the core to whoever is being waited for."
@inline function idle(waited::UInt64)::Nothing
    GC.safepoint()
    waited > 20_000 ? ccall(:sched_yield, Cint, ()) : ccall(:jl_cpu_pause, Cvoid, ())
    return nothing
end

function has_lane(worker::Worker, work::Union{Workspace, Nothing})::Bool
    return work !== nothing && worker.lane <= length(work.lanes)
end

function sleep_until_needed(worker::Worker)::Nothing
    @atomic worker.asleep = true
    # Whoever clears the flag decides: if it was a run, the semaphore has been posted, or will be.
    has_lane(worker, @atomic POOL.work) && (@atomicswap worker.asleep = false) && return nothing
    semaphore = worker.semaphore
    state = ccall(:jl_gc_safe_enter, Int8, ())
    ccall(:uv_sem_wait, Cvoid, (Ptr{Cvoid},), semaphore)
    ccall(:jl_gc_safe_leave, Cvoid, (Int8,), state)
    return nothing
end

function work_forever(handle::Ptr{Cvoid})::Cvoid
    worker = unsafe_pointer_to_objref(handle)::Worker
    set_zero_subnormals(true)
    since = time_ns()
    while true
        work = @atomic :acquire POOL.work
        wanted = has_lane(worker, work)
        if wanted && (advance!(work::Workspace, worker.lane) || help!(work::Workspace, worker.lane))
            since = time_ns()
        elseif !wanted && time_ns() - since > SPIN_NANOSECONDS
            sleep_until_needed(worker)
            since = time_ns()
        else
            idle(time_ns() - since)
        end
    end
end

"Start the thread for the next lane. Returns false if the system has no more threads to give."
function start_worker()::Bool
    worker, thread = Worker(length(POOL.workers) + 2, Libc.malloc(256), false), Ref{UInt}(0)
    push!(POOL.workers, worker)
    entry = @cfunction(work_forever, Cvoid, (Ptr{Cvoid},))
    started = ccall(:uv_sem_init, Cint, (Ptr{Cvoid}, Cuint), worker.semaphore, 0) == 0 &&
        ccall(:uv_thread_create, Cint, (Ptr{UInt}, Ptr{Cvoid}, Any), thread, entry, worker) == 0
    started || Libc.free(pop!(POOL.workers).semaphore)
    return started
end

"Put the workers on a run, unless another has them."
function enlist_workers(work::Workspace)::Bool
    length(work.lanes) > 1 && (@atomicreplace POOL.work nothing => work).success || return false
    for lane in 2:length(work.lanes)
        lane - 1 <= length(POOL.workers) || start_worker() || break
        worker = POOL.workers[lane - 1]
        if (@atomic worker.asleep) && (@atomicswap worker.asleep = false)
            ccall(:uv_sem_post, Cvoid, (Ptr{Cvoid},), worker.semaphore)
        end
    end
    return true
end

dismiss_workers()::Nothing = @atomic :release POOL.work = nothing
