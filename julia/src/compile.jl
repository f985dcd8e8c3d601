"A traced, differentiated and planned step. See [`compile_loop`](@ref)."
struct CompiledLoop
    program::Program
    plan::Union{Engine.Plan, ReactantPlan}
    "The arguments that it was compiled for, with `nothing` for each array or number."
    skeleton::Any
    "The types and settings of the structs among those arguments."
    settings::Vector{Pair{String, Any}}
    "The step's outputs as they were traced."
    outputs::Any
end

"A traced, differentiated and planned function. See [`compile`](@ref)."
struct CompiledFunction <: Function
    loop::CompiledLoop
end

function Base.show(io::IO, loop::CompiledLoop)
    place = loop.plan isa ReactantPlan ? "on Reactant" : "$(length(loop.plan.lanes)) threads"
    return print(io, "CompiledLoop(", length(loop.program.ports), " arrays, ", place, ")")
end

"The program that `backend` is given for `recorded`, and the plan that runs it."
function planned(recorded::Program; backend = :native, device = nothing, options...)
    if backend === :reactant
        isempty(options) && return recorded, reactant_plan(recorded, device)
        throw(HotLoopError("`$(first(keys(options)))` is not an option of backend = :reactant."))
    elseif backend !== :native
        throw(HotLoopError("backend is $(repr(backend)), but it must be :native or :reactant."))
    elseif !(device in (nothing, :cpu))
        message = "device is $(repr(device)), but the native engine has only :cpu."
        throw(HotLoopError("$message Use backend = :reactant."))
    end
    program = differentiate(recorded)
    return program, Engine.Plan(program; options...)
end

function build_loop(@nospecialize(step), @nospecialize(args::NamedTuple); options...)::CompiledLoop
    recorded, outputs = Tracer.record(step, args.state, args.data, args.hyper)
    program, plan = planned(recorded; options...)
    skeleton = Tracer.map_leaves(x -> Tracer.is_static(x) ? Some(x) : nothing, args; form = :named)
    return CompiledLoop(program, plan, skeleton, Tracer.settings_of("", args), outputs)
end

function one_step(path::String, @nospecialize(array))
    Tracer.is_static(array) && return array
    if !(array isa AbstractArray && ndims(array) > 0)
        throw(HotLoopError("$path must be an array whose last axis counts steps."))
    end
    return Tracer.ArraySpec(Tracer.element_type(eltype(array)), Tracer.shape(array)[1:(end - 1)])
end

"""
    compile_loop(step, state; data = (;), hyper = (;), backend = :native, device, threads, width)

Compile `step(state, batch, hyper) -> (new_state, outputs)` for [`run!`](@ref).

The arguments are examples: only their structure, types and sizes count. Each is an array or number,
or a tree of them. The last axis of each array of `data` counts
steps, and `batch` is one step's slice. Anything else that `step` uses is fixed at its present
value.

`threads` is the most to use, and `width` the Float32s in a vector. Both default to the machine's.

With Reactant.jl loaded, `backend = :reactant` has it differentiate and compile the step, for
`device` (`:cpu` or `:cuda`; by default Reactant's choice). It takes neither `threads` nor `width`.

```julia
total = fill(0.0)
loop = compile_loop((sum, x, _) -> (sum .+ x, nothing), total; data = [0.0])
run!(loop, total; data = [1.0, 2.0, 3.0])
total[] == 6  # true
```
"""
function compile_loop(
    @nospecialize(step),
    @nospecialize(state);
    data = (;),
    hyper = (;),
    options...,
)
    batch = Tracer.map_paths(one_step, "data", Any[data])
    return build_loop(step, (; state, data = batch, hyper); options...)
end

"""
    compile(f, args...; backend = :native, device, threads, width)

Compile `f` for arguments like `args`, and return a function that takes such arguments. Numbers
among them may change from call to call. Its keyword `into` takes arrays to write the results to,
in a tree like theirs. See [`compile_loop`](@ref) for the keywords.

```julia
scaled = compile((x, a) -> a .* x, [0.0, 0.0], 0.0)
scaled([1.0, 2.0], 3.0) == [3, 6]  # true
```
"""
function compile(@nospecialize(f), @nospecialize(args...); options...)
    examples = (; state = (;), data = (;), hyper = Tracer.Arguments(args))
    return CompiledFunction(build_loop(Stateless(f), examples; options...))
end

"A function of `Tracer.Arguments`, as a step."
struct Stateless
    f::Any
end
(step::Stateless)(state, _, args::Tracer.Arguments) = state, last_step(step.f(args.values...))

function (f::CompiledFunction)(@nospecialize(args...); into = nothing)
    (; program, plan, outputs) = f.loop
    inputs = input_leaves(f.loop, (; state = (;), data = (;), hyper = Tracer.Arguments(args)))
    targets = Any[]
    into === nothing || Tracer.map_paths("into", Any[outputs, into], :none) do path, output, target
        return Tracer.is_static(output) || push!(targets, result_array(path, output, target))
    end
    return execute(program, plan, inputs, 1, outputs, targets)
end

function is_dense(@nospecialize(x), type::DataType)::Bool
    x isa StridedArray && eltype(x) === type || return false
    return x isa Array || strides(x) == Base.size_to_strides(1, size(x)...)
end

"`target`, if the traced array `output` can be written there. A number needs no place."
function result_array(path::String, @nospecialize(output), @nospecialize(target))
    ndims(output) == 0 && return nothing
    type = Tracer.element_type(eltype(output))
    is_dense(target, type) && size(target) == size(output) && return target
    wanted = "a dense array of $type and size $(size(output))"
    throw(HotLoopError("$path should be $wanted, but it is $(summary(target))."))
end

"The dense array that a port reads or writes. States are used as they are, and the rest converted."
function bound_array(port::IR.Port, @nospecialize(leaf), steps::Int)::AbstractArray
    value, type = leaf isa CounterRNG ? leaf.words : leaf, port.node.type
    dims = Tuple(port.role === :data ? Int[port.dims; steps] : port.dims)
    if !(value isa Union{Real, AbstractArray{<:Real}}) || size(value) != dims
        throw(HotLoopError("$(port.name) should have size $dims, but it is $(summary(value))."))
    end
    is_dense(value, type) && return value
    if port.role === :state
        message = "$(port.name) is updated in place, so it must be a dense array of $type, not " *
            "$(summary(value)). Keep a single number in `fill(x)`."
        throw(HotLoopError(message))
    elseif eltype(value) <: AbstractFloat && !(type <: AbstractFloat)
        throw(HotLoopError("$(port.name) was compiled for $type, but it is $(summary(value))."))
    elseif !(type <: AbstractFloat) &&
            !all(x -> isinteger(x) && typemin(type) <= x <= typemax(type), value)
        throw(HotLoopError(
            "$(port.name) was compiled for $type, but holds a number outside its range.",
        ))
    end
    return value isa Real ? fill(type(value)) : Array{type}(value)
end

"Refuse states and results that share memory with another array: a step writes them while it reads."
function check_separate(ports::Vector{IR.Port}, addresses::Vector{Ptr{UInt8}}, steps::Int)::Nothing
    function stop(i::Int)::Ptr{UInt8}
        bytes = length(ports[i].node) * sizeof(ports[i].node.type)
        return addresses[i] + bytes * (IR.is_per_step(ports[i]) ? steps : 1)
    end
    # In order of address, an array overlaps an earlier one if it starts before the furthest end.
    furthest = furthest_state = 0
    for i in sortperm(addresses)
        is_state = ports[i].role === :state || IR.is_output(ports[i])
        other = is_state ? furthest : furthest_state
        if other != 0 && addresses[i] < stop(other)
            first, second = ports[min(i, other)].name, ports[max(i, other)].name
            throw(HotLoopError("$first shares memory with $second. Pass a copy."))
        end
        (furthest == 0 || stop(i) > stop(furthest)) && (furthest = i)
        is_state && (furthest_state = i)
    end
    return nothing
end

function input_leaves(loop::CompiledLoop, @nospecialize(args::NamedTuple))::Vector{Any}
    found = Any[]
    for role in keys(args)
        trees = Any[loop.skeleton[role], args[role]]
        Tracer.map_paths(String(role), trees, :none) do path, fixed, leaf
            fixed === nothing && return push!(found, leaf)
            isequal(fixed.value, leaf) && return nothing
            throw(HotLoopError("$path was $(repr(fixed.value)) when compiled, and can't change."))
        end
    end
    Tracer.require_settings(loop.settings, "", args)
    return found
end

function step_count(@nospecialize(data), steps::Union{Integer, Nothing})::Int
    arrays = filter!(leaf -> leaf isa AbstractArray && ndims(leaf) > 0, Tracer.all_leaves(data))
    count = steps !== nothing ? steps : isempty(arrays) ? 1 : size(arrays[1])[end]
    return count >= 1 ? count : throw(HotLoopError("A run needs at least one step, not $count."))
end

"""
    run!(loop, state; data = (;), hyper = (;), steps) -> outputs

Run a [`compile_loop`](@ref) for `steps` steps, by default as many as `data` has, or else one. The
arrays of `state` are updated in place. Each output gains a last axis that counts steps, unless it
is marked by [`last_step`](@ref). An interrupt takes effect between steps.

```julia
x = fill(1.0)
doubling = compile_loop((x, _, _) -> (2 .* x, x), x)
run!(doubling, x; steps = 3) == [1, 2, 4]  # true
```
"""
function run!(
    loop::CompiledLoop,
    @nospecialize(state);
    data = (;),
    hyper = (;),
    steps::Union{Integer, Nothing} = nothing,
)
    inputs = input_leaves(loop, (; state, data, hyper))
    return execute(loop.program, loop.plan, inputs, step_count(data, steps), loop.outputs)
end

"""
Run `total` steps on the leaves `inputs`, and return the results in a tree like `outputs`. `targets`
may have an array, or `nothing`, for each result.
"""
function execute(
    program::Program,
    plan::Union{Engine.Plan, ReactantPlan},
    inputs::Vector{Any},
    total::Int,
    @nospecialize(outputs),
    targets::Vector{Any} = Any[],
)
    ports = program.ports
    arrays = Any[bound_array(port, leaf, total) for (port, leaf) in zip(ports, inputs)]
    for (i, port) in enumerate(ports[(length(inputs) + 1):end])
        dims = port.role === :output ? Int[port.dims; total] : port.dims
        target = get(targets, i, nothing)
        push!(arrays, target === nothing ? Array{port.node.type}(undef, Tuple(dims)) : target)
    end
    GC.@preserve arrays begin
        addresses, progress = Ptr{UInt8}[pointer(array) for array in arrays], Engine.Progress(0, 0)
        check_separate(ports, addresses, total)
        GC.@preserve addresses while progress.done < total && progress.failed == 0
            progress = Engine.run_steps(plan, pointer(addresses), progress.done, total)
        end
    end
    progress.failed == 0 ||
        throw(CheckError(program.checks[progress.failed].message, progress.done + 1))
    results = arrays[(length(inputs) + 1):end]
    unwrapped(array) = ndims(array) == 0 ? array[] : array
    return Tracer.map_leaves(x -> Tracer.is_static(x) ? x : unwrapped(popfirst!(results)), outputs)
end

"""
    stablehlo(compiled) -> String

One step of a compiled loop, or a compiled function, as a StableHLO module with its gradients
derived. With `backend = :reactant` they are still `enzyme.autodiff` calls.
"""
stablehlo(loop::CompiledLoop)::String = IR.stablehlo(loop.program)
stablehlo(f::CompiledFunction)::String = stablehlo(f.loop)
