# An optimiser's step as one primitive of `graph.jl`. Its arguments are named: `x`, `g`, `steps` (taken
# so far), `ids` if the gradient is sparse, then the slots and the settings that are not zero. Its
# attributes are its flags.

const Settings = Dict{Symbol, Any}

setting(s::Settings, name::Symbol) = get(s, name, 0)

function graph_sgd(s::Settings, flags::Vector{Int})
    return Models.SGD(s[:lr], setting(s, :momentum), setting(s, :dampening), flags[1] == 1)
end

function graph_adagrad(s::Settings, ::Vector{Int})
    return Models.Adagrad(s[:lr], s[:eps], setting(s, :lr_decay))
end

function graph_rmsprop(s::Settings, flags::Vector{Int})
    return Models.RMSprop(s[:lr], s[:alpha], s[:eps], setting(s, :momentum), flags[1] == 1)
end

function graph_adam(s::Settings, flags::Vector{Int})
    return Models.Adam(
        s[:lr];
        β1 = s[:beta1],
        β2 = s[:beta2],
        ϵ = s[:eps],
        weight_decay = setting(s, :decoupled_decay),
        amsgrad = flags[1] == 1,
        early_ϵ = flags[2] == 1,
    )
end

const GRAPH_OPTIMISERS = Dict{Symbol, Function}(
    :sgd => graph_sgd,
    :adagrad => graph_adagrad,
    :rmsprop => graph_rmsprop,
    :adam => graph_adam,
)

const SLOT_NAMES = (:m, :v, :peak, :velocity, :squares)

"The new weights, and then the new slots in the order in which they were given."
function optimiser_step(p::Primitive)::Vector{IR.Node}
    # A traced number stands for all of an array's elements, so one method serves every rank.
    s = Settings(name => Tracer.number(arg) for (name, arg) in zip(p.names, p.args))
    o = GRAPH_OPTIMISERS[p.op](s, p.attrs)
    haskey(s, :weight_decay) && (o = Models.Penalised(o, s[:weight_decay]))
    names = Symbol[name for name in p.names if name in SLOT_NAMES]
    sparse = haskey(s, :ids)
    if sparse
        for name in Symbol[:x; :g; names]
            s[name] = Tracer.traced(s[name].node, IR.at_rank(s[name].node.dims, 2))
        end
    end
    slots = NamedTuple{Tuple(names)}(Tuple(Any[s[name] for name in names]))
    if sparse
        ids = Tracer.traced(s[:ids].node, [length(s[:ids].node)]) .+ 1
        x, state = Models.optimise_columns(o, s[:x], ids, s[:g], (; steps = s[:steps], slots))
        slots = state.slots
    else
        x, slots = Models.rule(o, s[:x], s[:g], slots, s[:steps] + 1)
    end
    return IR.Node[x.node; IR.Node[slots[name].node for name in names]]
end
