# Machine code from LLVM's textual IR, through the C interface of the LLVM that Julia ships with.
# The IR is already vectorised, so it needs no optimisation passes, and a loop compiles several
# times faster than the same Julia function would.

const Handle = Ptr{Cvoid}

"Whether loops can be compiled. Their IR needs opaque pointers, and vectors that can round."
can_compile()::Bool = OPAQUE && (Sys.ARCH === :aarch64 || native_width() >= 8)

"A function of LLVM's C interface."
llvm_function(name::Symbol)::Handle = Libc.Libdl.dlsym(Libc.Libdl.dlopen(Base.libllvm_name), name)

macro llvm(call::Expr)
    head = call.args[1]
    head.args[1] = Expr(:$, :(llvm_function($(QuoteNode(head.args[1])))))
    return esc(:(@ccall $call))
end

function check_llvm(failure::Handle)::Nothing
    failure == C_NULL && return nothing
    error("LLVM: ", unsafe_string(@llvm LLVMGetErrorMessage(failure::Handle)::Cstring))
end

"The process's compiler, which keeps the code that it has made. It targets this processor."
const JIT = Ref{Handle}(C_NULL)

"Compile a module, and return the addresses of the functions that it defines under `names`."
function machine_code(text::String, names::Vector{String})::Vector{Int}
    JIT[] == C_NULL &&
        check_llvm(@llvm LLVMOrcCreateLLJIT(JIT::Ref{Handle}, C_NULL::Handle)::Handle)
    jit, shared = JIT[], @llvm LLVMOrcCreateNewThreadSafeContext()::Handle
    context = @llvm LLVMOrcThreadSafeContextGetContext(shared::Handle)::Handle
    buffer = @llvm LLVMCreateMemoryBufferWithMemoryRangeCopy(
        text::Ptr{UInt8},
        sizeof(text)::Csize_t,
        "loops"::Cstring,
    )::Handle
    parsed, message = Ref{Handle}(), Ref{Cstring}()
    failed = @llvm LLVMParseIRInContext(
        context::Handle,
        buffer::Handle,
        parsed::Ref{Handle},
        message::Ref{Cstring},
    )::Cint
    # Generating code from an invalid module could end the process. 2 asks for a status instead.
    failed == 0 &&
        (failed = @llvm LLVMVerifyModule(parsed[]::Handle, 2::Cint, message::Ref{Cstring})::Cint)
    failed == 0 || error("LLVM: ", unsafe_string(message[]))
    @llvm LLVMDisposeMessage(message[]::Cstring)::Cvoid
    unit = @llvm LLVMOrcCreateNewThreadSafeModule(parsed[]::Handle, shared::Handle)::Handle
    @llvm LLVMOrcDisposeThreadSafeContext(shared::Handle)::Cvoid
    library = @llvm LLVMOrcLLJITGetMainJITDylib(jit::Handle)::Handle
    check_llvm(
        @llvm LLVMOrcLLJITAddLLVMIRModule(jit::Handle, library::Handle, unit::Handle)::Handle
    )
    return map(names) do name
        address = Ref(0)
        check_llvm(@llvm LLVMOrcLLJITLookup(jit::Handle, address::Ref{Int}, name::Cstring)::Handle)
        return address[]
    end
end
