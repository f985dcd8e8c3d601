"""Word vectors: train them on a corpus, search them, and read and write word2vec's files.

`_embed` drives a run. `_corpus` opens text, lists of words or token ids as one stream of ids, which
`_epochs` hands to the threads of `_trainer`. `_vectors` is the result. `_reading` and `_writing`
handle its files.
"""

from hotloop._words._embed import embed
from hotloop._words._vectors import WordVectors

__all__ = ["WordVectors", "embed"]
