# The recipes for embeddings. A batch has room for `size` pairs, of which the first `count` are
# used.

function table_specs(options::Options)
    T, dim = float_type(options), options["dim"]::Int
    center = spec(T, dim, options["centers"])
    context = spec(T, dim, options["contexts"])
    return (; center, context)
end

function pair_specs(options::Options)
    T, n = float_type(options), options["size"]::Int
    return (; center_ids = spec(Int64, n), context_ids = spec(Int64, n), labels = spec(T, n))
end

"The batch with its ids counting from 1."
function one_based(batch)
    center_ids, context_ids = batch.center_ids .+ 1, batch.context_ids .+ 1
    return merge(batch, (; center_ids, context_ids))
end

"The mean loss and its gradient in each whole table."
function dense_gradients(tables, pairs, used)
    loss, grads = Tracer.value_and_gradient(tables) do (center, context)
        Models.embedding_loss(center, context, pairs..., used)
    end
    return (; loss, grads)
end

"The mean loss and, for each pair, its gradient in the two columns that the pair names."
function sparse_gradients(tables, pairs, used, count)
    total, grads = Models.column_gradients(tables, pairs, used)
    loss = total / count
    center = Models.summed_by_id(pairs.center_ids, grads.center ./ count)
    context = Models.summed_by_id(pairs.context_ids, grads.context ./ count)
    return (; loss, grads = (; center, context))
end

function embedding_grad_program(options::Options)::Program
    args = (; tables = table_specs(options), pairs = pair_specs(options), count = spec(Int64))
    return record_function(args) do (tables, padded, count)
        pairs, used = one_based(padded), padding_mask(length(padded.labels), count)
        options["sparse"] && return sparse_gradients(tables, pairs, used, count)
        return dense_gradients(tables, pairs, used)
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
    program, _ = Tracer.record(state, pair_specs(options), hyper) do state, padded, (lr, count)
        optimiser = kind(lr)
        pairs, used = one_based(padded), padding_mask(length(padded.labels), count)
        state, loss = Models.embedding_update(optimiser, state, pairs, used)
        return state, (; loss)
    end
    return program
end
