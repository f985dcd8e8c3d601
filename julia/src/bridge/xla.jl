"""
The most steps in one execution on jaxlib, and the bytes that their data and outputs should fit in.
Python times each execution and shortens the next, so a large capacity doesn't delay Ctrl-C.
"""
const XLA_MOST_STEPS, XLA_STEP_BYTES = 1024, 2^22

"""
A program as StableHLO, for Python's XLA back end. Each of `"mains"` makes a module together with
`"step"`, which is long and so is sent once.
"""
function xla_functions(program::Program; tf32::Bool, cpu::Bool)::Options
    capacity = XLA.capacity_of(program, XLA_MOST_STEPS, XLA_STEP_BYTES)
    mains = Options("loop" => XLA.main_function(program, XLA.JAXLIB, capacity; gpu = !cpu))
    if !any(IR.is_per_step, program.ports)
        mains["once"] = XLA.main_function(program, XLA.JAXLIB, 1; looped = false)
    end
    step = XLA.step_function(program; tf32, cpu, gpu = !cpu)
    return Options("capacity" => capacity, "mains" => mains, "step" => step)
end
