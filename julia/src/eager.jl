# Gradients outside a compiled function. Each call traces the function, since what it captures may
# have changed, and finds the plan for what it recorded. Enzyme.jl takes what can't be traced.

"The plans of the latest gradients, the most recent last."
const RECENT_PLANS = Pair{IR.Words, Engine.Plan}[]
const RECENT_PLANS_LOCK = ReentrantLock()
const MOST_RECENT_PLANS = 16

function plan_for(program::Program)::Engine.Plan
    key = IR.fingerprint(program)
    known = @lock RECENT_PLANS_LOCK begin
        place = findlast(pair -> pair.first == key, RECENT_PLANS)
        place === nothing ? nothing : popat!(RECENT_PLANS, place).second
    end
    plan = known === nothing ? last(planned(program)) : known
    @lock RECENT_PLANS_LOCK begin
        length(push!(RECENT_PLANS, key => plan)) > MOST_RECENT_PLANS && popfirst!(RECENT_PLANS)
    end
    return plan
end

"The program for `f`'s value and gradient at `variables`, which are the floats of `args`."
function record_eagerly(@nospecialize(f), args::Tracer.Arguments, variables::Vector{Any})
    step = Stateless(Tracer.Call(Tracer.record_gradient, Any[f, args]))
    return Tracer.record(step, (;), (;), Tracer.Arguments(["the variables"], Any[variables]))
end

"""
    gradient_by(derive, f, args, backend)

`derive(f, args)` is Enzyme.jl's value and gradient, or `nothing` if that is not loaded.
"""
function gradient_by(
    @nospecialize(derive),
    @nospecialize(f),
    args::Tracer.Arguments,
    backend::Symbol,
)
    if haskey(task_local_storage(), :hotloop_untraced)
        throw(HotLoopError("A gradient can't be nested in one that Enzyme.jl derives. $NESTING"))
    end
    variables = Tracer.variables_of(args)
    backend === :enzyme && return untraced_gradient(derive, f, args, variables)
    recorded, outputs = try
        Tracer.undoing_draws(Tracer.Call(record_eagerly, Any[f, args, variables]))
    catch error
        error isa HotLoopError && backend === :auto && derive !== nothing || rethrow()
        return untraced_gradient(derive, f, args, variables, error.message)
    end
    # Captured arrays become inputs, so that the next batch of ids or labels finds the same plan.
    program, constants = IR.without_arrays(recorded)
    return execute(program, plan_for(program), append!(variables, constants), 1, outputs)
end

const NESTING = "Write both functions so that they can be traced."

"Enzyme.jl's gradient. `refusal` is why the tracer gave none, if it was asked."
function untraced_gradient(
    @nospecialize(derive),
    @nospecialize(f),
    args::Tracer.Arguments,
    variables::Vector{Any},
    refusal::String = "",
)
    derive === nothing && throw(HotLoopError("backend = :enzyme needs `import Enzyme`."))
    # Enzyme.jl gives each block of memory one gradient, so leaves that shared theirs would get the
    # sum of both.
    own = Tracer.with_variables!(Any[own_copy(x) for x in variables], args, identity)
    value, grads = task_local_storage(:hotloop_untraced, true) do
        # A plain call finds a nested gradient, on which Enzyme.jl would never finish compiling.
        Tracer.undoing_draws(() -> Tracer.loss_in(f(own...)); always = true)
        isempty(refusal) ||
            @info "Enzyme.jl takes this function, and may need minutes. $refusal" maxlog = 1
        return derive(f, Tuple(own))
    end
    trees = map(own, grads) do arg, grad
        return Tracer.map_leaves((x, g) -> Tracer.is_variable(x) ? g : nothing, arg, grad)
    end
    return value, length(trees) == 1 ? trees[1] : Tuple(trees)
end

own_copy(@nospecialize(x)) = ndims(x) == 0 ? x[] : collect(x)

function Tracer.eager_value_and_gradient(@nospecialize(f), args::Tracer.Arguments, backend::Symbol)
    extension = Base.get_extension(@__MODULE__, :HotLoopEnzymeExt)
    extension === nothing && return gradient_by(nothing, f, args, backend)
    derive = Base.invokelatest(getglobal, extension, :value_and_gradient)
    return gradient_by((g, xs) -> Base.invokelatest(derive, g, xs), f, args, backend)
end

"""
    AutoHotLoop(; compile = false)

A back end for DifferentiationInterface.jl, which must be loaded. By default each call traces the
function, as [`gradient`](@ref) does. With `compile = true`, preparation compiles it, which fixes
whatever it captures. Pass what changes as a `Constant`.

    DifferentiationInterface.gradient(x -> sum(abs2, x), AutoHotLoop(), [1.0, 2.0])  # [2.0, 4.0]
"""
function AutoHotLoop end
