# A counted loop as one kernel. Its body is planned as a program of its own, for one thread: carried
# values are its states, and iterations its steps. Where the body treats a batch column by column,
# it is planned for a slice of the batch, and the slices are the kernel's units.

"Where a port of the body starts, and how far it moves with each slice and each iteration."
struct LoopPort
    address::Address
    slice_bytes::Int
    step_bytes::Int
end

"Runs `count` steps of `plan` on each slice, in the memory at `work`."
struct CountedLoop <: Kernel
    plan::Plan
    calls::Vector{KernelCall}
    ports::Vector{LoopPort}
    work::LoopPort
    count::Int
    slices::Int
end

scratch_bytes(kernel::CountedLoop)::Int = kernel.plan.scratch_bytes

# The body borrows the frame, which other threads would read if the call were shared in pieces.
most_pieces(::CountedLoop, ::Int, ::Int)::Int = 1

"""
A loop's memory starts with the body's table of base addresses. Its flags, arena and shadows follow.
"""
function table_bytes(plan::Plan)::Int
    return round_up(sizeof(Ptr{UInt8}) * port_slot(plan.ports + length(plan.shadows)), CACHE_LINE)
end

function locate(frame::Frame, port::LoopPort, slice::Int)::Ptr{UInt8}
    return locate(UInt8, frame, port.address) + slice * port.slice_bytes
end

"Fill the body's table of base addresses at `work` for a slice's first iteration, and return it."
function bind_body(kernel::CountedLoop, frame::Frame, work::Ptr{UInt8}, slice::Int)::Ptr{Ptr{UInt8}}
    plan = kernel.plan
    bases, flags = Ptr{Ptr{UInt8}}(work), work + table_bytes(plan)
    unsafe_store!(flags + COPIES_HOME, true)
    unsafe_store!(flags + IS_FIRST, true)
    unsafe_store!(bases, flags, LAST_STEP_SLOT)
    unsafe_store!(bases, flags + CACHE_LINE, ARENA_SLOT)
    unsafe_store!(bases, pointer(plan.constants), CONSTANT_SLOT)
    for (index, port) in enumerate(kernel.ports)
        unsafe_store!(bases, locate(frame, port, slice), port_slot(index))
    end
    free = flags + CACHE_LINE + plan.arena_bytes
    for shadow in plan.shadows
        unsafe_store!(bases, free, shadow.slot)
        free += shadow_bytes(shadow)
    end
    return bases
end

# The body stays at step 0 while its ports move, since a sequence may be strided or reversed.
function execute(kernel::CountedLoop, frame::Frame, from::Int, to::Int)
    outer_bases, outer_step, work = frame.bases, frame.step, locate(frame, kernel.work, from)
    for slice in from:(to - 1)
        bases = bind_body(kernel, frame, work, slice)
        frame.bases, frame.step = bases, 0
        for _ in 1:kernel.count
            for call in kernel.calls
                holds(call.conditions, frame) || continue
                perform(Base.inferencebarrier(call.kernel), call, frame)
            end
            for (index, port) in enumerate(kernel.ports)
                slot = port_slot(index)
                unsafe_store!(bases, unsafe_load(bases, slot) + port.step_bytes, slot)
            end
            unsafe_store!(unsafe_load(bases, LAST_STEP_SLOT) + IS_FIRST, false)
        end
        frame.bases, frame.step = outer_bases, outer_step
    end
    return nothing
end

"A loop's body as a program, with a port for each parameter and then for each output."
function body_program(body::IR.Body, carried::Int, varying::Int)::Program
    (; parameters, results), ports = body, Port[]
    for (i, x) in enumerate(parameters)
        # A sequence moves on with each iteration, so unlike a setting's, its work is not hoisted.
        role, next = i <= carried ? (:state, results[i]) : (i <= varying ? :state : :hyper, x)
        push!(ports, Port("parameter $i", role, x.dims, x, next))
    end
    append!(ports, Port[Port("output", :output, y.dims, y) for y in results[(carried + 1):end]])
    return Program(ports, IR.Check[])
end

"A matrix with a dense column for each iteration, as `(elements, slices, iterations)`."
function by_slices(matrix::View, slices::Int)::View
    rows = size(matrix, 1) ÷ slices
    dims, strides = [rows, slices, size(matrix, 2)], [1, rows, stride(matrix, 2)]
    return View(matrix.address, matrix.type, dims, strides)
end

function LoopPort(view::View)
    bytes = element_bytes(view)
    return LoopPort(view.address, stride(view, 2) * bytes, stride(view, 3) * bytes)
end

"""
The instruction that runs `loop`. Sequences and `outputs` have dense columns. The other `args` are
dense, and the carried ones are updated in place.
"""
function loop_instruction(
    l::Lowering,
    loop::IR.Loop,
    args::Vector{View},
    outputs::Vector{View},
)::Instruction
    (; body, count, sources, is_sliced) = IR.sliced_body(loop)
    program = body_program(body, loop.carried, loop.carried + loop.sequences)
    plan = Plan(program; threads = 1, l.width)
    bytes = table_bytes(plan) + CACHE_LINE + plan.arena_bytes + shadow_bytes(plan.shadows)
    work = temporary(l, Bool, [bytes, count])
    views = map(sources, is_sliced) do i, sliced
        matrix = IR.is_sequence(loop, i) ? args[i] : reshaped(args[i], [length(args[i])])
        return by_slices(matrix, sliced ? count : 1)
    end
    stacks = View[by_slices(y, count) for y in outputs]
    calls = KernelCall[call for job in only(plan.lanes) for call in job.calls]
    ports = LoopPort[LoopPort(view) for view in View[views; stacks]]
    kernel = CountedLoop(plan, calls, ports, LoopPort(work), loop.count, count)
    accesses = Access[reading(view, size(view, 2) > 1 ? 2 : 0) for view in views]
    written = View[views[1:(loop.carried)]; stacks; work]
    append!(accesses, Access[writing(view, 2) for view in written])
    return Instruction(kernel, accesses, count, count * loop.count * plan.cost)
end

function push_maps!(maps::Vector{Pair{Map, Int}}, kernel::CountedLoop, times::Int)
    return push_maps!(maps, kernel.plan, times * kernel.count * kernel.slices)
end
