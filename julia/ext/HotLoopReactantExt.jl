"`backend = :reactant`: Reactant.jl differentiates a program, and compiles it for a CPU or a GPU."
module HotLoopReactantExt

using HotLoop: Executable, HotLoopError
using Reactant: Reactant

client_for(::Nothing) = Reactant.XLA.default_backend()

function client_for(device::Symbol)
    try
        return Reactant.XLA.client(String(device))
    catch error
        error isa Union{KeyError, AssertionError} || rethrow()
        throw(HotLoopError(
            "Reactant has no $device device. Check the driver, and that Reactant_jll was installed " *
                "for it. Or leave `device` out, to run on whichever it has.",
        ))
    end
end

function executable(text::String, examples::Vector{Any}, device::Union{Symbol, Nothing})::Executable
    client = client_for(device)
    to_device(values::Vector) = Reactant.to_rarray(values; client)
    # Reactant's own rewrites would come before Enzyme, where they could turn a selection into a
    # maximum, whose slope at a tie is another. XLA optimises the result all the same.
    compiled = Reactant.compile(
        Reactant.Ops.hlo_call,
        (text, map(to_device, examples)...);
        client,
        optimize = :only_enzyme,
    )
    return Executable(to_device, args -> compiled(text, args...), array -> Array(array))
end

end
