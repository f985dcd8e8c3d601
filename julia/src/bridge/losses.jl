# `hotloop.julia_loss`: a function in a user's Julia source, as programs that Python can run, or
# make part of a fused step. Text comes as hexadecimal, so that no character needs escaping.

"The functions that have been defined. Julia can't unload a module, so they are kept."
const LOSSES = Any[]

const STACK_BYTES = 2^24

from_hex(text::String)::String = String(hex2bytes(text))

"Thrown for a fault in the user's code or arguments. `reason` names no file and quotes no source."
struct Refusal <: Exception
    message::String
    reason::Union{String, Nothing}
end

"Call `f`, which runs the user's code, and turn whatever it throws into a `Refusal`."
function refusing(@nospecialize(f))
    function attempt()
        try
            return Base.invokelatest(f)
        catch error
            return Base.invokelatest(refusal_for, error, catch_backtrace())
        end
    end
    # Julia turns the overflow of a task's stack into an error, but not that of a Python thread's.
    result = fetch(schedule(Task(attempt, STACK_BYTES)))
    return result isa Refusal ? throw(result) : result
end

function refusal_for(@nospecialize(error), @nospecialize(backtrace))::Refusal
    error isa HotLoopError && return Refusal(error.message, split(error.message, Tracer.PLACE)[1])
    error isa StackOverflowError &&
        return Refusal("The Julia code calls itself without end.", nothing)
    text = sprint(showerror, error)
    is_size = error isa Union{DimensionMismatch, BoundsError} &&
        Tracer.callee_in(backtrace) !== nothing
    return Refusal(text * Tracer.places_in(backtrace), is_size ? text : nothing)
end

"A module for a user's source, where HotLoop's names and `include` work as in a script."
function new_module()::Module
    home = Module(:JuliaLoss)
    Core.eval(home, :(const HotLoop = $HotLoop))
    Core.eval(home, :(using .HotLoop))
    Core.eval(home, :(include(path::AbstractString) = Base.include($home, path)))
    Core.eval(home, :(exit(_...) = error("`exit` would end the Python process")))
    return home
end

"The names of the arguments of the method that has the most."
function argument_names(found::Vector{Method})::Vector{String}
    names = Base.method_argnames(argmax(method -> method.nargs, found))[2:end]
    is_usable(name::Symbol)::Bool = Base.isidentifier(name) && name !== :_
    return String[is_usable(name) ? String(name) : "arg$i" for (i, name) in enumerate(names)]
end

function define_loss(request::Options)::Options
    source, file, name = (from_hex(request[key]::String) for key in ("source", "file", "name"))
    home = new_module()
    refusing() do
        # With this, the source's own `include`s are relative to its file.
        task_local_storage(() -> include_string(home, source, file), :SOURCE_PATH, file)
    end
    f = refusing(() -> isdefined(home, Symbol(name)) ? getglobal(home, Symbol(name)) : nothing)
    if isempty(refusing(() -> methods(f)))
        message = "The source defines no function `$name`."
        throw(Refusal(message, message))
    end
    number = @lock LOADED_LOCK length(push!(LOSSES, f))
    found = refusing(() -> collect(Method, methods(f)))
    reply = Options("loss" => number, "arguments" => argument_names(found))
    reply["counts"] = Int[method.nargs - 1 for method in found]
    variadic = Int[method.nargs - 2 for method in found if method.isva]
    isempty(variadic) || (reply["variadic"] = minimum(variadic))
    return reply
end

"An array with its axes in reverse. Python's last axis is the first in memory, and Julia's first."
reversed_axes(@nospecialize(x)) = ndims(x) < 2 ? x : permutedims(x, ndims(x):-1:1)

"""
`f(args...)`, and then the gradient in each of the arguments `wrt` of its sum weighted by `weights`.
"""
function loss_outputs(@nospecialize(f), args::Vector{Any}, wrt::Vector{Int}, @nospecialize(weights))
    function result(@nospecialize(variables...))
        given = copy(args)
        given[wrt] .= variables
        value = f(map(reversed_axes, given)...)
        value isa Union{Real, AbstractArray} && return reversed_axes(Tracer.as_traced(value))
        throw(HotLoopError(
            "The function must return a number or an array, not a $(typeof(value)).",
        ))
    end
    isempty(wrt) && return (result(),)
    (_, value), grads = Tracer.value_and_gradient(args[wrt]...) do variables...
        y = result(variables...)
        size(y) == size(weights) && eltype(y) <: AbstractFloat && return sum(y .* weights), y
        throw(HotLoopError("A gradient needs a function that returns one float, not $(repr(y))."))
    end
    return length(wrt) == 1 ? (value, grads) : (value, grads...)
end

"The one argument of integers that a check depends on, or an empty name."
function culprit(program::Program, check::IR.Check)::String
    read = Set{IR.Node}(IR.reachable([check.flag]))
    ports = filter(
        x -> !IR.is_output(x) && x.node in read && x.node.type in IR.INTEGERS,
        program.ports,
    )
    return length(ports) == 1 ? ports[1].name : ""
end

"""
Compile a loss. `dtypes` and `shapes` describe the arguments, and then the weights if there is a
`wrt`. `fixed` has a position and a value for each integer that is to be a constant.
"""
function compile_loss(request::Options)::Options
    f, wrt = (@lock LOADED_LOCK LOSSES[request["loss"]::Int]), Int[i + 1 for i in request["wrt"]]
    specs = Any[
        ArraySpec(ELEMENTS[dtype], reverse!(collect(Int, shape)))
        for (dtype, shape) in zip(request["dtypes"], request["shapes"])
    ]
    examples = Tracer.Arguments(String[from_hex(name) for name in request["names"]], specs)
    recorded = refusing() do
        return record_function(examples) do inputs
            args = copy(inputs.values)
            weights = isempty(wrt) ? nothing : pop!(args)
            for (position, value) in request["fixed"]
                args[position + 1] = value
            end
            return loss_outputs(f, args, wrt, weights)
        end
    end
    reply = load(recorded, request)
    reply["culprits"] = String[culprit(recorded, check) for check in recorded.checks]
    return reply
end

"""
The outputs of a loaded program on `args`, and then the flags of its checks, as one node. This is
how a loss, with the gradient that Enzyme derived, becomes part of a graph of Python's.
"""
function read_call(args::Vector{IR.Node}, attrs::Vector{Int})::IR.Node
    loaded = @lock LOADED_LOCK get(LOADED, get(attrs, 1, 0), nothing)
    loaded === nothing && throw(HotLoopError("It calls a program that is not loaded."))
    (; ports, checks) = loaded.program
    inputs = IR.Node[port.node for port in ports if !IR.is_output(port)]
    if isempty(args) || map(IR.array_type, inputs) != map(IR.array_type, args)
        throw(HotLoopError("Its arguments don't fit the program that it calls."))
    end
    results = IR.Node[port.node for port in ports if IR.is_output(port)]
    append!(results, IR.Node[check.flag for check in checks])
    return IR.tuple_of(IR.inline(IR.Body(inputs, results), args))
end
