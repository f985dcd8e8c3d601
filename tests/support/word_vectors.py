"""One small table of vectors, as hotloop and gensim each hold it."""

import numpy as np
import pytest

from hotloop import WordVectors
from support.corpora import TOPICS

KeyedVectors = pytest.importorskip("gensim.models").KeyedVectors  # It has no build for Python 3.14.

WORDS = [word for topic in TOPICS for word in topic] + ["7", "no\xa0break", "nan"]
OURS = WordVectors(WORDS, np.random.default_rng(0).normal(size=(len(WORDS), 5)))
THEIRS = KeyedVectors(5)
THEIRS.add_vectors(WORDS, OURS.vectors)
