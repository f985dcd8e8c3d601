# The embedding programs. Their ids count from 0, and of `size` pairs the first `count` are used.

const Options = Dict{String, Any}

spec(type::DataType, dims::Int...) = ArraySpec(type, collect(Int, dims))
float_type(options::Options)::DataType = options["dtype"] == "float64" ? Float64 : Float32

"Trace a function that is run once, and keeps no state."
record_function(f, args) = first(Tracer.record(
    (state, _, hyper) -> (state, last_step(f(hyper))),
    (;),
    (;),
    args,
))

function table_specs(options::Options)
    T, dim = float_type(options), options["dim"]::Int
    return (; center = spec(T, dim, options["centers"]), context = spec(
        T,
        dim,
        options["contexts"],
    ))
end

function pair_specs(options::Options)
    n = options["size"]::Int
    return (; center_ids = spec(Int64, n), context_ids = spec(Int64, n), labels = spec(
        float_type(options),
        n,
    ))
end

from_one(pairs) = (; center_ids = pairs.center_ids .+ 1, context_ids = pairs.context_ids .+
    1, pairs.labels)
first_of(size::Int, count) = Tracer.positions(count, size) .<= count

function embedding_grad_program(options::Options)::Program
    args = (; tables = table_specs(options), pairs = pair_specs(options), count = spec(Int64))
    return record_function(args) do (tables, padded, count)
        pairs, used = from_one(padded), first_of(length(padded.labels), count)
        if options["sparse"]
            total, grads = Models.column_gradients(tables, pairs, used)
            ids = (; center = pairs.center_ids, context = pairs.context_ids)
            return (; loss = total / count, grads = map(
                (i, g) -> Models.summed_by_id(i, g ./ count),
                ids,
                grads,
            ))
        end
        loss, grads = Tracer.value_and_gradient(tables) do (center, context)
            Models.embedding_loss(center, context, pairs..., used)
        end
        return (; loss, grads)
    end
end

const OPTIMISERS = Dict{String, DataType}(
    "sgd" => Models.SGD,
    "adagrad" => Models.Adagrad,
    "adam" => Models.Adam,
)

function embedding_train_program(options::Options)::Program
    kind, tables = OPTIMISERS[options["optimizer"]], table_specs(options)
    state = (; tables, optimisers = map(table -> Models.optimiser_state(kind(0), table), tables))
    hyper = (; lr = spec(Float64), count = spec(Int64))
    program, _ = Tracer.record(state, pair_specs(options), hyper) do state, pairs, (lr, count)
        new, loss = Models.embedding_update(
            kind(lr),
            state,
            from_one(pairs),
            first_of(length(pairs.labels), count),
        )
        return new, (; loss)
    end
    return program
end
