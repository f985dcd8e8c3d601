"""
    skipgram_loss(logits, weights, labels)

The total loss of skip-gram with negative sampling (Mikolov et al. 2013, arXiv:1310.4546) over a
matrix of pairs. Each counts `weights` times, and `labels` are 1 for neighbours and 0 for noise.
"""
skipgram_loss(logits, weights, labels) = sum(weights .* logistic_loss.(logits, labels))

"""
    skipgram_update(tables, block, labels) -> (tables, loss)

One step of SGD on `block = (; center_ids, context_ids, weights, lr)`, which pairs every center with
every context. Centers share their noise words, so the work is three small matrix products (Ji et al.
2016, arXiv:1604.04661). The learning rate is per pair. The loss is per neighbour, with its noise.
"""
function skipgram_update(tables, block, labels)
    (total, logits), grads = value_and_gradient(pair_columns(tables, block)) do (center, context)
        products = center' * context
        skipgram_loss(products, block.weights, labels), products
    end
    check(isfinite(sum(abs2, logits)), "the vectors have grown without bound")
    center = scatter_add(tables.center, block.center_ids, -block.lr .* grads.center)
    context = scatter_add(tables.context, block.context_ids, -block.lr .* grads.context)
    return (; center, context), total / sum(block.weights .* labels)
end
