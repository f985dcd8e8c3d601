"""Looking words up and finding their neighbours, with gensim as the reference."""

import numpy as np
import pytest

from hotloop import InputError, WordVectors
from support.word_vectors import OURS, THEIRS, WORDS

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize(
    ("positive", "negative", "topn"),
    [
        ("cat", [], 10),
        (["cat", "東京"], ["dog"], 3),
        ([], ["7"], 99),
        (2, [], 1),
        (3 * OURS["cat"], [], 4),
        ([OURS["cat"] + OURS["dog"]], [], 3),
        (["7", 3 * OURS["cat"]], [OURS["dog"]], 5),
        (OURS.vectors[:2], "7", 5),
    ],
)
def test_most_similar_agrees_with_gensim(positive, negative, topn):
    words, cosines = zip(*OURS.most_similar(positive, negative, topn), strict=True)
    expected = dict(THEIRS.most_similar(positive, negative, topn))
    assert words == tuple(expected)
    np.testing.assert_allclose(cosines, list(expected.values()), atol=1e-6)
    assert OURS.similarity("cat", "7") == pytest.approx(THEIRS.similarity("cat", "7"), abs=1e-6)


def test_it_reads_like_a_mapping():
    assert list(OURS) == WORDS
    assert ("cat" in OURS, "cow" in OURS, -1 in OURS) == (True, False, False)
    with pytest.raises(KeyError, match=r"^'cow' is not among the 27 words"):
        OURS["cow"]
    with pytest.raises(InputError, match="nothing"):
        OURS.most_similar("cat", "cat")
    with pytest.raises(InputError, match="twice"):
        WordVectors(["a", "a"], np.eye(2))
    with pytest.raises(InputError, match="a row for each word"):
        WordVectors(["a"], np.eye(2))


def test_the_torch_layer_is_a_copy_of_the_table():
    import torch

    layer = OURS.to_torch(freeze=False)
    assert isinstance(layer, torch.nn.Embedding)
    assert (layer.weight.requires_grad, OURS.to_torch().weight.requires_grad) == (True, False)
    np.testing.assert_array_equal(layer(torch.tensor(OURS.index("dog"))).detach(), THEIRS["dog"])
    layer.weight.data.zero_()
    assert OURS.vectors.all()


def test_a_vector_may_be_a_list_or_a_tensor_and_integers_still_name_rows():
    import torch

    vector = OURS["cat"]
    for form in (vector.tolist(), [vector.tolist()], torch.tensor(vector, requires_grad=True)):
        assert OURS.most_similar(form) == OURS.most_similar(vector)
    assert OURS.most_similar(np.arange(5)) == OURS.most_similar(iter(WORDS[:5]))


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        (np.ones(4), r"shape \(4,\).* 5 numbers"),
        (np.full(5, np.nan), "nan"),
        (np.zeros(5), "nothing"),
    ],
)
def test_a_vector_that_does_not_fit_is_refused(vector, message):
    with pytest.raises(InputError, match=message):
        OURS.most_similar(vector)
