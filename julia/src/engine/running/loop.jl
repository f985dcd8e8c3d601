# A counted loop as one kernel. Its body is planned as a program of its own, for one thread: carried
# values are its states, sequences its per-step data, and iterations its steps.

"Runs `count` steps of `plan`, whose ports are at `ports`, in the memory at `work`."
struct CountedLoop <: Kernel
    plan::Plan
    calls::Vector{KernelCall}
    ports::Vector{Address}
    work::Address
    count::Int
end

scratch_bytes(kernel::CountedLoop)::Int = kernel.plan.scratch_bytes

"""
A loop's memory starts with the body's table of base addresses. Its flags, arena and shadows follow.
"""
function table_bytes(plan::Plan)::Int
    return round_up(sizeof(Ptr{UInt8}) * port_slot(plan.ports + length(plan.shadows)), CACHE_LINE)
end

"Fill the body's table of base addresses, and return it."
function bind_body(kernel::CountedLoop, frame::Frame)::Ptr{Ptr{UInt8}}
    plan, work = kernel.plan, locate(UInt8, frame, kernel.work)
    bases, flags = Ptr{Ptr{UInt8}}(work), work + table_bytes(plan)
    unsafe_store!(flags + COPIES_HOME, true)
    unsafe_store!(bases, flags, LAST_STEP_SLOT)
    unsafe_store!(bases, flags + CACHE_LINE, ARENA_SLOT)
    unsafe_store!(bases, pointer(plan.constants), CONSTANT_SLOT)
    for (index, address) in enumerate(kernel.ports)
        unsafe_store!(bases, locate(UInt8, frame, address), port_slot(index))
    end
    free = flags + CACHE_LINE + plan.arena_bytes
    for shadow in plan.shadows
        unsafe_store!(bases, free, shadow.slot)
        free += shadow_bytes(shadow)
    end
    return bases
end

# The body borrows the frame. Other threads read a frame only while its call is shared in pieces,
# and a loop is one unit of work, which is never shared.
function execute(kernel::CountedLoop, frame::Frame, ::Int, ::Int)
    outer_bases, outer_step = frame.bases, frame.step
    frame.bases = bind_body(kernel, frame)
    for step in 0:(kernel.count - 1)
        frame.step = step
        for call in kernel.calls
            holds(call.conditions, frame) || continue
            perform(Base.inferencebarrier(call.kernel), call, frame)
        end
    end
    frame.bases, frame.step = outer_bases, outer_step
    return nothing
end

"A loop's body as a program, with a port for each parameter and then for each output."
function body_program(loop::IR.Loop)::Program
    (; parameters, results) = loop.body
    ports = Port[]
    for (i, x) in enumerate(parameters)
        role = i <= loop.carried ? :state : IR.is_sequence(loop, i) ? :data : :hyper
        push!(ports, Port("parameter $i", role, x.dims, x, role === :state ? results[i] : x))
    end
    append!(ports, Port[Port("output", :output, y.dims, y) for y in IR.outputs_of(loop)])
    return Program(ports, IR.Check[])
end

"""
The instruction that runs `loop`. `args` and `outputs` are dense, and the carried ones of `args` are
updated in place.
"""
function loop_instruction(
    l::Lowering,
    loop::IR.Loop,
    args::Vector{View},
    outputs::Vector{View},
)::Instruction
    program = body_program(loop)
    plan = Plan(program; threads = 1, l.width)
    bytes = table_bytes(plan) + CACHE_LINE + plan.arena_bytes + shadow_bytes(plan.shadows)
    work = temporary(l, Bool, [bytes])
    calls = KernelCall[call for job in only(plan.lanes) for call in job.calls]
    ports = Address[x.address for x in View[args; outputs]]
    kernel = CountedLoop(plan, calls, ports, work.address, loop.count)
    accesses = Access[map(reading, args); map(writing, View[args[1:(loop.carried)]; outputs; work])]
    return Instruction(kernel, accesses, 1, loop.count * plan.cost)
end
