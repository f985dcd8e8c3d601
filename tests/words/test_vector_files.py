"""Files of vectors, with gensim as the independent reader and writer."""

import gzip
import pickle
import re
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pytest
from gensim.models import FastText, KeyedVectors, Word2Vec
from gensim.models.fasttext import save_facebook_model
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hotloop import CheckpointError, Embedding, HotloopError, InputError, WordVectors
from support.corpora import assert_same
from support.word_vectors import OURS, THEIRS, WORDS

pytestmark = [pytest.mark.host_independent, pytest.mark.filterwarnings("error::UserWarning")]
seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)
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
    "a tab after the word": re.sub(r"(?m)^([^ ]+) ", "\\1\t", TEXT.partition("\n")[2]),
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
        ("0.5 0.2\n0.1 nan\n", "'0.1' is not finite.* no words"),
        ("a corpus by mistake\n", "Line 1 .* 'corpus'"),
        ("word\nlist\n", "Line 1"),
        ("999999999999 999999999999\na 1\n", "Line 2"),
        (b"2 2\na " + bytes(8) + b"\nb " + bytes(5), "cut short or damaged after 1"),
        (b"2 2\na " + bytes(8) + b"\n", "says 2"),
        ("2 2\na 1 2\nb 3", "Line 3 .* cut short"),
        ("2 2\n0.1 0.2\n0.3 0.4\n", "Line 2 .* no word"),
        ("2 2\na 1 2\nroute 66 3 4\n", "Line 3 .* a word with a space"),
        ("2 2\na 1 2\n\n 3 4\n", "Line 4 .* a word is a line break"),
        ("\t0\t1\t2\na\t0.5\t0.2\t0.1\n", "numbers the columns"),
        ('{"a": [0.5, 0.2]}', "is JSON"),
        (pickle.dumps({"a": [0.5]}), "Python pickle"),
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


ODD = "\t\r\0\x01\x0b\x0c\x1a\x1c\x85\xa0\u2028\ufeff\u0301#\"',.-019eé東🙂"
odd_words = st.one_of(
    st.text(ODD, max_size=4),
    st.text(st.characters(codec="utf-8", exclude_characters=" \n"), max_size=6),
    st.sampled_from(["", "nan", "0.5", "7", "</s>", "%PDF-1.4", '{"a":', "a\t1", "word"]),
)
phrases = st.lists(st.text("abXY09é東.", max_size=9), min_size=1, max_size=4).map(" ".join)


def random_table(seed, shape, kind="normal"):
    rng = np.random.default_rng(seed)
    if kind == "any bits":
        table = rng.integers(2**32, size=shape, dtype=np.uint32).view(np.float32)
        return np.where(np.isfinite(table), table, np.float32(0))
    if kind == "round":
        return rng.choice(np.float32([0, 1, -1, 0.5, 0.7, 10]), shape)
    return np.float32(rng.normal(size=shape) * 10.0 ** rng.integers(-3, 2))


def written_by_gensim(folder, words, table, form):
    theirs, path = KeyedVectors(table.shape[1]), str(folder / "vectors")
    theirs.add_vectors(words, table)
    theirs.save_word2vec_format(path, binary=form == "binary", write_header=form != "no header")
    return path


def quietly_loaded(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return WordVectors.load(path)


@pytest.mark.parametrize("form", ["text", "binary", "no header"])
@seeded
@given(
    words=st.lists(odd_words, min_size=1, max_size=6, unique=True),
    dim=st.sampled_from([1, 2, 3, 50]),
    kind=st.sampled_from(["normal", "round", "any bits"]),
    seed=st.integers(0, 2**32),
)
@example(words=["river", "", "town"], dim=50, kind="normal", seed=0)
def test_what_gensim_writes_and_reads_back_is_read_alike(
    tmp_path_factory, form, words, dim, kind, seed
):
    if form == "no header" and words[0].startswith("\ufeff"):
        words = ["first", *words]  # at the very start, that character is a byte-order mark
    table = random_table(seed, (len(words), dim), kind)
    path = written_by_gensim(tmp_path_factory.getbasetemp(), words, table, form)
    read = KeyedVectors.load_word2vec_format(
        path, binary=form == "binary", no_header=form == "no header"
    )
    assert read.index_to_key == words
    assert_same(quietly_loaded(path), WordVectors(words, read.vectors))


@pytest.mark.parametrize("form", ["text", "binary"])
@seeded
@given(
    words=st.lists(phrases, min_size=1, max_size=6, unique=True),
    dim=st.sampled_from([16, 50]),
    kind=st.sampled_from(["normal", "round"]),
    seed=st.integers(0, 2**32),
)
def test_phrases_give_the_right_words_or_an_error_about_spaces(
    tmp_path_factory, form, words, dim, kind, seed
):
    words = [*words, "a-word-with-no-spaces-around-it"]
    table = random_table(seed, (len(words), dim), kind)
    path = written_by_gensim(tmp_path_factory.getbasetemp(), words, table, form)
    try:
        found = quietly_loaded(path)
    except InputError as error:
        assert re.search("a word with a space|may hold a space", str(error))
    else:
        assert_same(found, WordVectors(words, table))


@pytest.mark.parametrize("line_end", [b"", b"\n"])
@pytest.mark.parametrize("seed", range(5))
def test_phrases_in_a_binary_file_are_read_whole(tmp_path, line_end, seed):
    words = ["new york", "a b", "old car", "river", "route 66", " ", "são tomé e príncipe"]
    words += [f"{'x' * (i % 9)} {i}" for i in range(200)]
    table = random_table(seed, (len(words), 50))
    pairs = zip(words, table, strict=True)
    records = b"".join(word.encode() + b" " + row.tobytes() + line_end for word, row in pairs)
    content = b"%d 50\n" % len(words) + records
    assert_same(loaded(tmp_path, content), WordVectors(words, table))
    with pytest.raises(InputError, match="cut short"):
        loaded(tmp_path, content[:-9])


def test_a_line_break_is_a_word_in_gensims_binary_files(tmp_path):
    words, table = ["a", "\n", "b", "c\nd", ""], random_table(0, (5, 4))
    assert WordVectors.load(written_by_gensim(tmp_path, words, table, "binary")).words == words


@pytest.mark.parametrize("form", ["text", "binary", "no header"])
def test_a_file_cut_within_any_record_gives_an_error_or_a_warning(tmp_path, form):
    path = written_by_gensim(tmp_path, ["water", "fire", "é"], random_table(0, (3, 3)), form)
    whole = Path(path).read_bytes()
    for size in range(len(whole)):
        # With no header, whole lines, or the whole first numbers of the first, make a whole file.
        if form != "no header" or not re.fullmatch(rb"(?s).*\n|[^\n]* ", whole[:size]):
            with pytest.raises((InputError, UserWarning)):
                loaded(tmp_path, whole[:size])


@pytest.mark.parametrize(
    ("content", "message", "words"),
    [
        ("2 2\na 0.5 0.2\nb 0.1 0.3", "may be cut short .* 'b'", ["a", "b"]),
        ("0.11\t0.2\t0.3\n-0.52\t0.6\t0.7\n", "no words", ["0.11", "-0.52"]),
        ("1e-01 2e-01\n3e-01 4e-01\n", "no words", ["1e-01", "3e-01"]),
        ("2 2\na 1 2\nb 1e99 1\n", "'b' is not finite", ["a", "b"]),
        ("1 0 0\n0 1 0\n", "no words", ["1", "0"]),
        ("the 0.5 0.2\n the 0.1 0.3\n", "' the' were kept", ["the", " the"]),
        ("a    0.5 0.2\nbird 0.1 0.3\n", "taken for layout", ["a", "bird"]),
    ],
)
def test_a_doubtful_file_is_read_with_a_warning(tmp_path, content, message, words):
    with pytest.warns(UserWarning, match=message):
        assert loaded(tmp_path, content).words == words


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["text", "binary", "no header"])
def test_vectors_that_are_not_finite_are_read_as_in_gensim_and_never_similar(tmp_path, form):
    words = ["a", "b", "c", "d"]
    table = np.float32([[3, 4, 0], [np.nan, 1, 1], [np.inf, -np.inf, 1], [4, 3, 0]])
    with pytest.warns(UserWarning, match="'b' is not finite.* 2 in all"):
        vectors = WordVectors.load(written_by_gensim(tmp_path, words, table, form))
    assert vectors.words == words
    np.testing.assert_array_equal(vectors.vectors, table)
    assert vectors.most_similar("a") == [("d", pytest.approx(24 / 25))]
    with pytest.raises(InputError, match=r"vectors\['b'\].*nan"):
        vectors.similarity("a", "b")


def test_token_ids_are_words_enough(tmp_path):
    assert loaded(tmp_path, "0 0.5 0.2\n17 0.1 0.3\n").words == ["0", "17"]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_models_of_fasttext_and_gensim_are_named(tmp_path, suffix):
    path, options = str(tmp_path / f"model{suffix}"), {"vector_size": 4, "min_count": 1}
    save_facebook_model(FastText([WORDS], bucket=10, **options), path)
    with pytest.raises(InputError, match="a fastText model"):
        WordVectors.load(path)
    for model in (THEIRS, Word2Vec([WORDS], **options)):
        for protocol in (2, 4):
            model.save(path, pickle_protocol=protocol)
            with pytest.raises(InputError, match=r"gensim's save\(\) .* save_word2vec_format"):
                WordVectors.load(path)
