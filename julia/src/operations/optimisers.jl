# An optimiser's step on one array, for Python's graphs, as a composite of its rule in
# `models/optimisers.jl`. Its results are the new weights, and then the new slots.
#
# Its arguments are named: `x`, `g`, `steps` (taken so far), `ids` if the gradient is sparse, then
# the slots and the settings that are not zero. Its attributes are its flags, and then the names.

const SLOT_NAMES = (:m, :v, :peak, :velocity, :squares)

const STEP_NAMES = Symbol[
    :x, :g, :steps, :ids, SLOT_NAMES...,
    :lr, :eps, :momentum, :dampening, :lr_decay, :alpha, :beta1, :beta2,
    :weight_decay, :decoupled_decay,
]

const Settings = Dict{Symbol, Any}

setting(s::Settings, name::Symbol) = get(s, name, 0)

function sgd(s::Settings, (nesterov,)::Vector{Int})
    return Models.SGD(s[:lr], setting(s, :momentum), setting(s, :dampening), nesterov == 1)
end

adagrad(s::Settings, ::Vector{Int}) = Models.Adagrad(s[:lr], s[:eps], setting(s, :lr_decay))

function rmsprop(s::Settings, (centered,)::Vector{Int})
    return Models.RMSprop(s[:lr], s[:alpha], s[:eps], setting(s, :momentum), centered == 1)
end

function adam(s::Settings, (amsgrad, early_ϵ)::Vector{Int})
    return Models.Adam(
        s[:lr];
        β1 = s[:beta1],
        β2 = s[:beta2],
        ϵ = s[:eps],
        weight_decay = setting(s, :decoupled_decay),
        amsgrad = amsgrad == 1,
        early_ϵ = early_ϵ == 1,
    )
end

"How to make an optimiser of its settings and flags, and those that it can't do without."
struct StepKind
    optimiser::Function
    flags::Int
    settings::Vector{Symbol}
end

const STEP_KINDS = Dict{Symbol, StepKind}(
    :sgd => StepKind(sgd, 1, [:lr]),
    :adagrad => StepKind(adagrad, 0, [:lr, :eps]),
    :rmsprop => StepKind(rmsprop, 1, [:lr, :alpha, :eps]),
    :adam => StepKind(adam, 2, [:lr, :beta1, :beta2, :eps]),
)

step_flags(node::Node)::Vector{Int} = node.attrs[1:STEP_KINDS[node.op].flags]
step_names(node::Node)::Vector{Symbol} = STEP_NAMES[node.attrs[(STEP_KINDS[node.op].flags + 1):end]]

"The slots that the optimiser `op` keeps, with the given flags and named settings."
function slots_needed(op::Symbol, flags::Vector{Int}, names::Vector{Symbol})::Vector{Symbol}
    optimiser = STEP_KINDS[op].optimiser(Settings(name => 1.0 for name in names), flags)
    return collect(Symbol, keys(Models.slots(optimiser, 0.0)))
end

function step_shape(node::Node)::Vector{ArrayType}
    kind = STEP_KINDS[node.op]
    codes = node.attrs[(kind.flags + 1):end]
    is_named = length(codes) == length(node.args) && allunique(codes)
    is_named &= all(in(eachindex(STEP_NAMES)), codes) && all(in(0:1), step_flags(node))
    @require node is_named "needs $(kind.flags) flags, and a name for each argument"
    names = step_names(node)
    absent = setdiff(Symbol[:x; :g; :steps; kind.settings], names)
    @require node isempty(absent) "lacks the argument `$(absent[1])`"
    slots, needed = filter(in(SLOT_NAMES), names), slots_needed(node.op, step_flags(node), names)
    @require node issetequal(slots, needed) "needs the slots $needed, not $slots"

    args = Dict{Symbol, Node}(zip(names, node.args))
    x, ids = args[:x], get(args, :ids, nothing)
    common_type(node, Node[x, args[:g]])
    for (name, arg) in args
        fits = if name === :ids
            arg.type in IR.INTEGERS && length(arg.dims) <= 1 && length(x.dims) <= 2
        elseif name === :g && ids !== nothing
            arg.dims == IR.trimmed([size(x, 1), length(ids)])
        elseif name in (:x, :g) || name in SLOT_NAMES
            array_type(arg) == array_type(x)
        else
            array_type(arg) == (Float64, Int[])
        end
        @require node fits "of $x can't take $arg as `$name`"
    end
    return fill(array_type(x), 1 + length(slots))
end

function trace_step(node::Node)::Vector{Node}
    # A traced number stands for all of an array's elements, so one method serves every rank.
    args = Dict{Symbol, Node}(zip(step_names(node), node.args))
    s = Settings(name => Tracer.number(arg) for (name, arg) in args)
    o = STEP_KINDS[node.op].optimiser(s, step_flags(node))
    haskey(s, :weight_decay) && (o = Models.Penalised(o, s[:weight_decay]))
    names, sparse = filter(in(SLOT_NAMES), step_names(node)), haskey(s, :ids)
    if sparse
        for name in Symbol[:x; :g; names]
            s[name] = Tracer.traced(args[name], at_rank(args[name].dims, 2))
        end
    end
    slots = NamedTuple{Tuple(names)}(Tuple(Any[s[name] for name in names]))
    if sparse
        ids = Tracer.traced(args[:ids], [length(args[:ids])]) .+ 1
        x, state = Models.optimise_columns(o, s[:x], ids, s[:g], (; steps = s[:steps], slots))
        slots = state.slots
    else
        x, slots = Models.rule(o, s[:x], s[:g], slots, s[:steps] + 1)
    end
    return Tracer.nodes_of(Any[x, (slots[name] for name in names)...])
end

# The tracer's own checks of the ids are dropped, since an id of -1 stands for no column.
decompose_step(node::Node)::Node = IR.tuple_of(Tracer.tracing(() -> trace_step(node), node.graph))

"A dense step of the optimiser `op` with every flag set."
function example_step(op::Symbol, x::Function)::Node
    (; flags, settings) = STEP_KINDS[op]
    arrays = Symbol[:x; :g; slots_needed(op, ones(Int, flags), settings)]
    # A mean square is at least the square of a mean, and a sum of squares is positive.
    array(name::Symbol)::Node = apply(:add, x(5, 3), name in (:v, :peak, :squares) ? 20 : 0)
    args = Node[array(name) for name in arrays]
    numbers = [3; 0.9 ./ eachindex(settings)]
    append!(args, Node[constant(args[1].graph, Float64, n) for n in numbers])
    names = indexin([arrays; :steps; settings], STEP_NAMES)
    return add(draft(op, args; attrs = Int[ones(Int, flags); names]))
end

for (op, (; flags)) in STEP_KINDS
    define(
        op;
        arity = 4:length(STEP_NAMES),
        attributes = at_least(flags),
        types = IR.FLOATS,
        names = STEP_NAMES,
        shape = step_shape,
        decomposition = decompose_step,
        inline = true,
        examples = [x -> example_step(op, x)],
    )
end
