# The kernel that combines a step's checks. States are stored only if it finds that all of them
# held.

"""
Reads a step's checks. It writes the number of the first that failed (0 for none), then whether all
held.
"""
struct Verdict <: Kernel
    result::Address
    flags::Vector{Address}
end

const VERDICT_BYTES = 16

"Where the `Bool` is that says whether all checks held."
passed_flag(verdict::Address)::Address = Address(verdict.buffer, verdict.offset + sizeof(Int64))

function execute(kernel::Verdict, frame::Frame, ::Int, ::Int)
    failed = something(findfirst(flag -> !unsafe_load(locate(Bool, frame, flag)), kernel.flags), 0)
    unsafe_store!(locate(Int64, frame, kernel.result), failed)
    unsafe_store!(locate(Bool, frame, passed_flag(kernel.result)), failed == 0)
    return nothing
end

function verdict_instruction(result::View, flags::Vector{View})::Instruction
    kernel = Verdict(result.address, Address[flag.address for flag in flags])
    return Instruction(kernel, Access[map(reading, flags); writing(result)], 1, 2length(flags))
end
