"""Small corpora whose structure is known, and short runs on them."""

import numpy as np

import hotloop

TOPICS = [
    ["cat", "dog", "horse", "sheep", "naïve", "goat"],
    ["café", "thé", "crème", "bread", "açaí", "rice"],
    ["москва", "αθήνα", "東京", "서울", "القاهرة", "दिल्ली"],
    ["🙂", "#tag", "1,5", '"quoted"', "extraordinarily", "extraordinariness"],
]


def topic_lines(count: int = 300, seed: int = 0) -> list[list[str]]:
    """Each line draws its words from one topic."""
    rng = np.random.default_rng(seed)
    topics = rng.integers(len(TOPICS), size=count)
    return [[TOPICS[t][i] for i in rng.integers(6, size=rng.integers(1, 12))] for t in topics]


def as_text(lines: list[list[str]]) -> str:
    return "".join(" ".join(line) + "\n" for line in lines)


def train(corpus: object, output: object = None, **options: object) -> hotloop.WordVectors:
    defaults = {"dim": 12, "epochs": 1, "sample": 0, "min_count": 1, "threads": 1}
    return hotloop.embed(corpus, output, **{**defaults, "progress": False, **options})


def assert_same(found: hotloop.WordVectors, expected: hotloop.WordVectors) -> None:
    assert found.words == expected.words
    np.testing.assert_array_equal(found.vectors, expected.vectors)


def assert_topics_are_learnt(vectors: hotloop.WordVectors) -> None:
    for topic in TOPICS:
        for word in topic:
            assert {x for x, _ in vectors.most_similar(word, topn=5)} == set(topic) - {word}
