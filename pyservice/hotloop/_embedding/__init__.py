"""Skip-gram embeddings on pairs of ids that the caller supplies.

`embedding_grad` returns the loss and its gradients. `Embedding` owns two tables and an optimiser,
and trains them. The loss is in `julia/src/models/embedding.jl`.
`_words` trains from a corpus instead.
"""

from hotloop._embedding._gradient import embedding_grad
from hotloop._embedding._model import Embedding

__all__ = ["Embedding", "embedding_grad"]
