# Two tables of embeddings, trained so that the dot product of a pair's columns predicts its label.

"`softplus(z) - label * z`, arranged so that nothing overflows or cancels at any logit."
function logistic_loss(z, label)
    positive = z > 0
    return (positive - label) * z + log1p(exp(ifelse(positive, -z, z)))
end

"The loss of each pair of columns."
function pair_losses(centers, contexts, labels)
    logits = vec(sum(centers .* contexts; dims = 1))
    return logistic_loss.(logits, labels)
end

"""
    embedding_loss(center, context, center_ids, context_ids, labels, used = trues(length(labels)))

The mean skip-gram logistic loss (Mikolov et al. 2013, arXiv:1310.4546) of the pairs that are
`used`. Tables are `(dim, vocab)`, ids count from 1, and a label is 1 for a true pair and 0 for
noise.

```julia
embedding_loss(zeros(4, 10), zeros(4, 10), [1, 2], [3, 3], [1.0, 0.0]) ≈ log(2)  # true
```
"""
function embedding_loss(
    center,
    context,
    center_ids,
    context_ids,
    labels,
    used = trues(length(labels)),
)
    losses = pair_losses(center[:, center_ids], context[:, context_ids], labels)
    return sum(used .* losses) / count(used)
end

"Each pair's two columns."
function pair_columns(tables, pairs)
    center = tables.center[:, pairs.center_ids]
    context = tables.context[:, pairs.context_ids]
    return (; center, context)
end

"The total loss of the pairs that are `used`, and its gradient in each pair's two columns."
function column_gradients(tables, pairs, used)
    return value_and_gradient(pair_columns(tables, pairs)) do (center, context)
        sum(used .* pair_losses(center, context, pairs.labels))
    end
end

"""
    embedding_update(optimiser, state, pairs, used = trues(length(pairs.labels))) -> (state, loss)

One step on the columns that `pairs = (; center_ids, context_ids, labels)` name. `state` is
`(; tables, optimisers)`, each with a `center` and a `context`. The step descends the total loss, so
the learning rate is per pair, as in word2vec. The loss returned is the mean.

```julia
tables, sgd = (; center = ones(1, 2), context = zeros(1, 2)), SGD(1.0)
state = (; tables, optimisers = map(table -> optimiser_state(sgd, table), tables))
pairs = (; center_ids = [1], context_ids = [2], labels = [1.0])
state, loss = embedding_update(sgd, state, pairs)
state.tables.context == [0 0.5]  # true
```
"""
function embedding_update(optimiser::Optimiser, state, pairs, used = trues(length(pairs.labels)))
    total, grads = column_gradients(state.tables, pairs, used)
    check(isfinite(total), "the loss is not finite")
    # A gradient is no larger than the pair's other column, so this keeps the step from overflowing.
    norm = global_norm(pair_columns(state.tables, pairs))
    check(isfinite(norm), "the norm of the batch's vectors is not finite")
    ids = (; center = pairs.center_ids, context = pairs.context_ids)
    stepped = map(state.tables, ids, grads, state.optimisers) do table, ids, grad, memory
        optimise_columns(optimiser, table, ids, grad, memory)
    end
    return (; tables = map(first, stepped), optimisers = map(last, stepped)), total / count(used)
end
