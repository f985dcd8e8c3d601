"""Skip-gram embeddings: the gradient by itself, and a model that trains."""

from hotloop._embedding._gradient import embedding_grad
from hotloop._embedding._model import Embedding

__all__ = ["Embedding", "embedding_grad"]
