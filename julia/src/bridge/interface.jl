# The C functions. `request` compiles and answers questions, in TOML, and `run` takes steps. No
# exception may cross into C, so each reports a failure in its result.

const RECIPES = Dict{String, Function}(
    "embedding_grad" => embedding_grad_program,
    "embedding_train" => embedding_train_program,
    "graph" => graph_program,
    "skipgram" => skipgram_program,
    "sac_update" => sac_update_program,
    "sac_act" => sac_act_program,
    "sac_grad" => sac_grad_program,
)

"A program that the caller holds by its address."
mutable struct Loaded
    const program::Program
    const plan::Union{Engine.Plan, HotLoop.ReactantPlan}
    # What last went wrong on the device, for the caller to ask.
    fault::String
end

"Keeps what the caller holds from being collected."
const LOADED = Dict{Int, Loaded}()
const LOADED_LOCK = Threads.SpinLock()

function describe(port::IR.Port)::Options
    return Options(
        "name" => port.name,
        "role" => String(port.role),
        "dtype" => lowercase(string(port.node.type)),
        "shape" => reverse(port.dims),
    )
end

load(program::Program, threads::Int)::Options = hold(program, Engine.Plan(program; threads))

"Load a program whose gradients are not yet derived, on the back end that `request` names."
function load(recorded::Program, request::Options)::Options
    if get(request, "backend", "native") == "reactant"
        device = haskey(request, "device") ? Symbol(request["device"]::String) : nothing
        return hold(recorded, apart(HotLoop.reactant_plan, recorded, device))
    end
    return load(differentiate(recorded), threads_of(request))
end

threads_of(request::Options)::Int = get(Engine.default_threads, request, "threads")

"Keep a planned program until Python forgets it. Returns its handle, ports and checks."
function hold(program::Program, plan::Union{Engine.Plan, HotLoop.ReactantPlan})::Options
    loaded = Loaded(program, plan, "")
    handle = Int(pointer_from_objref(loaded))
    @lock LOADED_LOCK LOADED[handle] = loaded
    checks = String[check.message for check in program.checks]
    return Options(
        "handle" => handle,
        "ports" => Options[describe(port) for port in program.ports],
        "checks" => checks,
    )
end

function answer(request::Options)::Options
    for handle in get(request, "forget", Int[])
        @lock LOADED_LOCK delete!(LOADED, handle)
    end
    action = request["action"]::String
    threads = threads_of(request)
    if action == "compile"
        return load(RECIPES[request["recipe"]](request["options"])::Program, request)
    elseif action == "define_loss"
        return apart(define_loss, request)
    elseif action == "compile_loss"
        return apart(compile_loss, request)
    elseif action == "load_reactant"
        apart(HotLoop.load_reactant)
        return Options()
    elseif action == "fault"
        return Options("text" => (@lock LOADED_LOCK LOADED[request["handle"]]).fault)
    elseif action == "stablehlo"
        loaded = @lock LOADED_LOCK LOADED[request["handle"]]
        tf32, cpu = request["tf32"]::Bool, request["cpu"]::Bool
        return apart(xla_functions, loaded.program; tf32, cpu)
    elseif action == "profile"
        loaded = @lock LOADED_LOCK LOADED[request["handle"]]
        addresses = Ptr{Ptr{UInt8}}(request["addresses"]::Int)
        return apart(profile, loaded.plan, addresses, request["steps"]::Int)
    elseif action == "cores"
        return Options("cores" => usable_cores())
    elseif action == "operations"
        return Options("names" => sort!(String[String(op) for op in keys(IR.OPERATIONS)]))
    elseif action == "info"
        return Options(
            "julia" => string(VERSION),
            "vector_width" => Engine.native_width(),
            "threads" => Engine.threads_allowed() ? threads : 1,
        )
    end
    throw(HotLoopError("There is no action $(repr(action))."))
end

function reply_to(text::String)::String
    reply = try
        answer(TOML.parse(text))
    catch error
        failure(error, catch_backtrace())
    end
    return sprint(TOML.print, reply)
end

function failure(@nospecialize(error), @nospecialize(backtrace))::Options
    error isa HotLoopError && return Options("error" => error.message)
    error isa Refusal || return Options("error" => sprint(showerror, error, backtrace))
    # The user's code wrote this text, and TOML takes only valid characters.
    reply = Options("refusal" => filter(isvalid, error.message))
    error.reason === nothing || (reply["reason"] = filter(isvalid, error.reason))
    return reply
end

"Answer a request. The caller passes the reply to `release`."
function request(text::Cstring)::Cstring
    try
        return ccall(:strdup, Cstring, (Cstring,), reply_to(unsafe_string(text)))
    catch
        return Cstring(C_NULL)
    end
end

release(reply::Ptr{Cvoid})::Cvoid = Libc.free(reply)

"""
Carry on with a run, as `Engine.run_steps` does. `call` holds the program's handle, the total of
steps, the steps done and the failed check (both updated here), and then each port's address.
Returns 0, or 1 if there was no memory to work in, or 2 if the device failed: "fault" then says how.
"""
function run(call::Ptr{Int})::Cint
    loaded = unsafe_pointer_to_objref(Ptr{Cvoid}(unsafe_load(call, 1)))::Loaded
    try
        addresses = Ptr{Ptr{UInt8}}(call + 4sizeof(Int))
        total, done = unsafe_load(call, 2), unsafe_load(call, 3)
        progress = Engine.run_steps(loaded.plan, addresses, done, total)
        unsafe_store!(call, progress.done, 3)
        unsafe_store!(call, progress.failed, 4)
        return 0
    catch error
        return loaded.plan isa Engine.Plan ? 1 : Base.invokelatest(keep_fault, loaded, error)::Int
    end
end

function keep_fault(loaded::Loaded, @nospecialize(error))::Int
    try
        loaded.fault = sprint(showerror, error)
        return 2
    catch
        return 1
    end
end

"The addresses of the C functions, as `name=address` pairs between commas."
function exports()::String
    functions = [
        "request" => @cfunction(request, Cstring, (Cstring,)),
        "release" => @cfunction(release, Cvoid, (Ptr{Cvoid},)),
        "run" => @cfunction(run, Cint, (Ptr{Int},)),
    ]
    append!(functions, corpus_exports())
    return join(String["$name=$(UInt(address))" for (name, address) in functions], ",")
end
