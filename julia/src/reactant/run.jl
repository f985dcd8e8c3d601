"A compiled [`loop_module`](@ref), with the copies to its device and back."
struct Executable
    "From a `Vector` to a new array on the device."
    to_device::Function
    "From the arguments of `@main` to its results. The arguments stay valid."
    call::Function
    "From an array on the device to a `Vector`."
    to_host::Function
end

"A program that a device runs on copies of the caller's arrays."
struct DevicePlan
    ports::Vector{IR.Port}
    capacity::Int
    executable::Executable
end

"Reactant keeps what it compiles in global tables that have no lock."
const DEVICE_LOCK = ReentrantLock()

"`compiler(text, examples)` makes an `Executable` for arguments like the vectors in `examples`."
function DevicePlan(@nospecialize(compiler), program::Program, capacity::Int = capacity_of(program))
    inputs = filter(!IR.is_output, program.ports)
    sizes = Int[prod(held_dims(port, capacity)) for port in inputs]
    bytes = sum((n * sizeof(port.node.type) for (port, n) in zip(inputs, sizes)); init = 0)
    if bytes > Sys.total_memory()
        throw(HotLoopError(
            "The program's arrays take $(Base.format_bytes(bytes)), which is more than this machine has.",
        ))
    end
    examples = Any[Int64[0], (zeros(port.node.type, n) for (port, n) in zip(inputs, sizes))...]
    executable = @lock DEVICE_LOCK compiler(loop_module(program, capacity), examples)
    return DevicePlan(program.ports, capacity, executable)
end

"The caller's memory for a port, as a vector: that of `count` steps after the first `skipped`."
function host_memory(port::IR.Port, address::Ptr{UInt8}, skipped::Int = 0, count::Int = 1)::Vector
    type, n = port.node.type, length(port.node)
    return unsafe_wrap(Array, Ptr{type}(address) + skipped * n * sizeof(type), count * n)
end

function padded_data(port::IR.Port, address::Ptr{UInt8}, done::Int, count::Int, capacity::Int)
    padded = zeros(port.node.type, capacity * length(port.node))
    return copyto!(padded, host_memory(port, address, done, count))
end

"""
Run from step `start` towards `stop`, and then store the states. If `sliced`, it ends early so that the
caller can be interrupted, though not so early that copying would take most of the time.
"""
function run_on_device(
    plan::DevicePlan,
    addresses::Vector{Ptr{UInt8}},
    start::Int,
    stop::Int,
    sliced::Bool,
)::Engine.Progress
    (; ports, capacity), (; to_device, call, to_host) = plan, plan.executable
    inputs, results, began = findall(!IR.is_output, ports), findall(is_result, ports), time()
    held = Any[
        port.role in (:state, :hyper) ? to_device(host_memory(port, address)) : nothing
        for (port, address) in zip(ports, addresses)
    ]
    deadline, done = sliced ? time() + max(0.05, 20 * (time() - began)) : Inf, start
    while done < stop && (done == start || time() < deadline)
        count = min(capacity, stop - done)
        for i in findall(port -> port.role === :data, ports)
            held[i] = to_device(padded_data(ports[i], addresses[i], done, count, capacity))
        end
        taken, verdict, new... = call(Any[to_device(Int64[count]), held[inputs]...])
        failed = Int(only(to_host(verdict)))
        if failed != 0
            # The failed step's states were never stored, so the steps before it are run again. That
            # spares every other step a choice between its old states and its new ones.
            passed = done + Int(only(to_host(taken))) - 1
            again = passed == start ?
                Engine.Progress(start, 0) :
                run_on_device(plan, addresses, start, passed, false)
            return again.failed == 0 ? Engine.Progress(passed, failed) : again
        end
        for (i, array) in zip(results, new)
            held[i] = array
            ports[i].role === :output || continue
            target = host_memory(ports[i], addresses[i], done, count)
            copyto!(target, 1, to_host(array), 1, length(target))
        end
        done += count
    end
    kept = sliced && done == stop ? (:state, :final) : (:state,)
    # Everything is fetched before anything is stored, so a fault of the device changes no state.
    fetched = Any[i => to_host(held[i]) for i in results if ports[i].role in kept]
    disable_sigint() do
        foreach(((i, values),) -> copyto!(host_memory(ports[i], addresses[i]), values), fetched)
    end
    return Engine.Progress(done, 0)
end

function Engine.run_steps(
    plan::DevicePlan,
    addresses::Ptr{Ptr{UInt8}},
    done::Int,
    total::Int,
)::Engine.Progress
    bound = unsafe_wrap(Array, addresses, length(plan.ports))
    # The executable's code may have been loaded after the caller began.
    return @lock DEVICE_LOCK Base.invokelatest(run_on_device, plan, bound, done, total, true)
end
