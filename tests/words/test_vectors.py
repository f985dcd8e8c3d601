"""Files of vectors and queries on them, with gensim as the independent reader and writer."""

import gzip
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from gensim.models import KeyedVectors

from hotloop import CheckpointError, Embedding, HotloopError, InputError, WordVectors
from support.corpora import TOPICS, assert_same

pytestmark = pytest.mark.host_independent

WORDS = [word for topic in TOPICS for word in topic] + ["7", "no\xa0break", "nan"]
OURS = WordVectors(WORDS, np.random.default_rng(0).normal(size=(len(WORDS), 5)))
THEIRS = KeyedVectors(5)
THEIRS.add_vectors(WORDS, OURS.vectors)
TEXT = f"{len(WORDS)} 5\n" + "".join(f"{w} {' '.join(map(str, OURS[w]))}\n" for w in WORDS)


def loaded(tmp_path, content, **options):
    path = tmp_path / "vectors"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return WordVectors.load(path, **options)


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.txt.gz", "v.bin.bz2", "v.xz"])
def test_gensim_reads_our_files_and_we_read_its(tmp_path, name):
    path, binary = str(tmp_path / name), ".bin" in name
    OURS.save(path)
    read = KeyedVectors.load_word2vec_format(path, binary=binary)
    assert_same(WordVectors(read.index_to_key, read.vectors), OURS)
    assert_same(WordVectors.load(path), OURS)
    THEIRS.save_word2vec_format(path, binary=binary)
    assert_same(WordVectors.load(path), OURS)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (25_000, 3)])
def test_any_finite_number_survives_a_file(tmp_path, binary, shape):
    table = np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32).view(np.float32)
    table[~np.isfinite(table)] = 0
    vectors = WordVectors(map(str, range(len(table))), table)
    vectors.save(tmp_path / "vectors", binary)
    assert_same(WordVectors.load(tmp_path / "vectors"), vectors)


FORMS = {
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "tabs": TEXT.replace(" ", "\t"),
    "spaces": TEXT.replace(" ", "  ").replace("\n", " \n "),
    "empty lines": "\n" + TEXT.replace("\n", "\n\n"),
    "no last line end": TEXT.rstrip(),
    "GloVe": TEXT.partition("\n")[2],
    "a word twice": TEXT.partition("\n")[2] + "cat 1 2 3 4 5\n",
    "gzip": gzip.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_file_gives_the_same_vectors(tmp_path, form, monkeypatch):
    monkeypatch.setattr("hotloop._words._files.BLOCK_BYTES", 97)
    assert_same(loaded(tmp_path, FORMS[form]), OURS)


def test_words_of_glove_may_hold_spaces(tmp_path):
    vectors = loaded(tmp_path, "a 1 2\n. . . 3 4\nat name@domain.com 5 6\n7 8 9\n")
    assert vectors.words == ["a", ". . .", "at name@domain.com", "7"]
    assert vectors.vectors.tolist() == [[1, 2], [3, 4], [5, 6], [8, 9]]
    with pytest.raises(InputError, match=r"Line 2 .* has 3 numbers"):
        loaded(tmp_path, "a 1 2\nb 3 4 5\n")


def test_accents_are_found_in_either_form(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    assert (
        loaded(tmp_path, unicodedata.normalize("NFD", TEXT)).index("café")
        == OURS.index(decomposed)
        == 6
    )


@pytest.mark.parametrize(
    "numbers", [b"1 2 3", np.float32([1, 2, 3]).tobytes()], ids=["text", "binary"]
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, numbers):
    content = b"1 3\ncaf\xe9 " + numbers + b"\n"
    with pytest.raises(InputError, match="--encoding"):
        loaded(tmp_path, content)
    assert loaded(tmp_path, content, encoding="cp1252")["café"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no vectors"),
        ("0 5\n", "no vectors"),
        ("3 2\na 1 2\nb 3 4\n", "has 2 whole vectors, but its first line says 3"),
        ("2 2\r\na 1 2\r\n\r\nb 3\r\n", "Line 4 .* has 1 numbers"),
        ("2 2\na 1 2\nb\n", "Line 3 .* has 0 numbers"),
        ("1 2\na 1,5 2,5\n", "Line 2 .* '1,5'.*decimal point"),
        ("2 2\na 1 2\nb nan 1\n", "'b' is not finite"),
        ("2 2\na 1 2\nb 1e99 1\n", "'b' is not finite"),
        ("a corpus by mistake\n", "Line 1 .* 'corpus'"),
        ("word\nlist\n", "Line 1"),
        ("999999999999 999999999999\na 1\n", "Line 2"),
        (b"2 2\na " + bytes(8) + b"\nb " + bytes(5), "cut short or damaged after 1"),
        (b"2 2\na " + bytes(8) + b"\n", "says 2"),
        (b"\x89PNG\0\0", "binary file"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, content)


def test_checkpoints_of_version_1_open_and_other_kinds_do_not(tmp_path):
    vectors = WordVectors.load(Path(__file__).parents[1] / "data" / "words-v1.safetensors")
    assert (vectors.words, vectors.counts.tolist()) == (["a", "é", "c"], [3, 2, 1])
    assert vectors.vectors.shape == (3, 2)
    Embedding(3, 2).save(tmp_path / "other")
    with pytest.raises(CheckpointError, match="kind"):
        WordVectors.load(tmp_path / "other")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "vectors.txt"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(HotloopError, match="No space"):
        OURS.save(path)
    with pytest.raises(InputError, match="can't be stored"):
        WordVectors(["two\nlines"], [[1.0]]).save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("positive", "negative", "topn"),
    [("cat", [], 10), (["cat", "東京"], ["dog"], 3), ([], ["7"], 99), (2, [], 1)],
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
