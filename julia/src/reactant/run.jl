# Running a program through Reactant.jl, which derives its gradients and compiles it with XLA.
#
# The caller's arrays are ordinary ones, so a run copies them to the device, calls the loop of
# `xla/loop.jl` there as often as it takes, and copies the states back. Nothing here calls Reactant:
# `ext/HotLoopReactantExt.jl` supplies an `Executable`, and tests may supply another.

"""
The most steps in one call of the loop, and the bytes that their data and outputs should fit in. A
call can't be interrupted, and a shorter run is padded, so both are small.
"""
const MOST_STEPS, STEP_BYTES = 256, 2^20

"A compiled [`reactant_module`](@ref), with the copies to its device and back."
struct Executable
    "From a `Vector` to a new array on the device."
    to_device::Function
    "From the arguments of `@main` to its results. The arguments stay valid."
    call::Function
    "From an array on the device to a `Vector`."
    to_host::Function
end

"A program that a device runs on copies of the caller's arrays."
struct ReactantPlan
    ports::Vector{IR.Port}
    "The most steps in one call of the executable."
    capacity::Int
    executable::Executable
end

"Reactant keeps what it compiles in global tables that have no lock."
const DEVICE_LOCK = ReentrantLock()

"The module that Reactant is given: the loop, and a step whose gradients are still to be derived."
function reactant_module(program::Program, capacity::Int)::String
    main = XLA.main_function(program, XLA.REACTANT, capacity)
    return "module {\n$main$(XLA.step_function(program))}\n"
end

"`compiler(text, examples)` makes an `Executable` for arguments like the vectors in `examples`."
function ReactantPlan(
    @nospecialize(compiler),
    program::Program,
    capacity::Int = XLA.capacity_of(program, MOST_STEPS, STEP_BYTES),
)
    inputs = filter(XLA.is_input, program.ports)
    sizes = Int[prod(XLA.device_dims(port, capacity)) for port in inputs]
    bytes = sum((n * sizeof(port.node.type) for (port, n) in zip(inputs, sizes)); init = 0)
    if bytes > Sys.total_memory()
        size = Base.format_bytes(bytes)
        throw(HotLoopError("The program's arrays take $size, which is more than this machine has."))
    end
    examples = Any[zeros(port.node.type, n) for (port, n) in zip(inputs, sizes)]
    push!(examples, Int32[0])
    executable = @lock DEVICE_LOCK compiler(reactant_module(program, capacity), examples)
    return ReactantPlan(program.ports, capacity, executable)
end

"The caller's memory for a port, as a vector: that of `count` steps after the first `skipped`."
function host_memory(port::IR.Port, address::Ptr{UInt8}, skipped::Int = 0, count::Int = 1)::Vector
    type, n = port.node.type, length(port.node)
    return unsafe_wrap(Array, Ptr{type}(address) + skipped * n * sizeof(type), count * n)
end

"The data of `count` steps after the first `done`, followed by zeros up to `capacity` steps."
function padded_data(port::IR.Port, address::Ptr{UInt8}, done::Int, count::Int, capacity::Int)
    padded = zeros(port.node.type, capacity * length(port.node))
    return copyto!(padded, host_memory(port, address, done, count))
end

"""
Run from step `start` towards `total`, and then store the states. It returns after about 50 ms, so
that the caller can be interrupted, though not so soon that copying would take most of the time.
"""
function run_on_device(plan::ReactantPlan, addresses::Vector{Ptr{UInt8}}, start::Int, total::Int)
    (; ports, capacity) = plan
    (; to_device, call, to_host) = plan.executable
    inputs, results = findall(XLA.is_input, ports), findall(XLA.is_result, ports)
    began = time()
    arrays = Any[
        port.role in (:state, :hyper) ? to_device(host_memory(port, address)) : nothing
        for (port, address) in zip(ports, addresses)
    ]
    deadline = time() + max(0.05, 20 * (time() - began))

    done, failed = start, 0
    while done < total && failed == 0 && (done == start || time() < deadline)
        count = min(capacity, total - done)
        for i in findall(port -> port.role === :data, ports)
            arrays[i] = to_device(padded_data(ports[i], addresses[i], done, count, capacity))
        end
        returned = collect(Any, call(push!(arrays[inputs], to_device(Int32[count]))))
        finished, failed = Vector{Int}(to_host(pop!(returned)))
        arrays[results] = returned
        for i in findall(port -> port.role === :output, ports)
            target = host_memory(ports[i], addresses[i], done, finished)
            copyto!(target, 1, to_host(arrays[i]), 1, length(target))
        end
        done += finished
    end

    # Everything is fetched before anything is stored, so a fault of the device changes no state.
    stored = done == total ? (:state, :final) : (:state,)
    fetched = Any[i => to_host(arrays[i]) for i in results if ports[i].role in stored]
    disable_sigint() do
        for (i, values) in fetched
            copyto!(host_memory(ports[i], addresses[i]), values)
        end
    end
    return Engine.Progress(done, failed)
end

function Engine.run_steps(plan::ReactantPlan, addresses::Ptr{Ptr{UInt8}}, done::Int, total::Int)
    bound = unsafe_wrap(Array, addresses, length(plan.ports))
    # The executable's code may have been loaded after the caller began.
    progress = @lock DEVICE_LOCK Base.invokelatest(run_on_device, plan, bound, done, total)
    return progress::Engine.Progress
end
