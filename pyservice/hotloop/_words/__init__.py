"""Word vectors: trained from a corpus, and read from and written to word2vec's files."""

from hotloop._words._embed import embed
from hotloop._words._vectors import WordVectors

__all__ = ["WordVectors", "embed"]
