"""Corpora as people have them give the clean one's vectors, or a message that helps."""

import bz2
import gzip
import io
import json
import lzma
import unicodedata
import zipfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotloop
from hotloop import InputError, InputTypeError
from hotloop._words._corpus import pieces
from hotloop._words._lexicon import Lexicon
from support.corpora import as_text, assert_same, topic_lines, train

pytestmark = pytest.mark.host_independent

LINES = topic_lines(60)
TEXT = as_text(LINES)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def clean():
    return train(LINES)


@pytest.fixture
def written(tmp_path):
    def write(content, name="corpus.txt"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks then end inside words, characters and line ends."""
    monkeypatch.setattr("hotloop._words._files.BLOCK_BYTES", 61)


FORMS = {
    "plain": TEXT,
    "BOM": TEXT.encode("utf-8-sig"),
    "joined BOMs": "".join("\ufeff" + line for line in TEXT.splitlines(keepends=True)),
    **{name: ("\ufeff" + TEXT).encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le")},
    **{repr(end): TEXT.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\x85", "\u2028")},
    **{repr(gap): TEXT.replace(" ", gap) for gap in ("\t", "   ", "\xa0", "\u3000", "\u200b")},
    "empty lines": "\n\n" + TEXT.replace("\n", " \n\n \t\n"),
    "no last line end": TEXT.rstrip(),
    "DOS end": TEXT + "\x1a",
    "NFD": unicodedata.normalize("NFD", TEXT),
    "long junk": TEXT.replace("\n", " " + "x" * 1001 + "\n", 1).replace(" ", f" {'é' * 9000} ", 1),
    "gz": gzip.compress(TEXT.encode()),
    "two gz": gzip.compress(TEXT.encode()[:999]) + gzip.compress(TEXT.encode()[999:]),
    "bz2": bz2.compress(TEXT.encode("utf-16")),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_file_gives_the_same_bits(form, written, small_blocks, clean):
    assert_same(train(written(FORMS[form])), clean)


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16-le", "utf-16-be"])
def test_another_encoding_is_refused_until_it_is_named(encoding, written, clean):
    path = written(TEXT.encode(encoding))
    with pytest.raises(InputError, match="--encoding " + encoding * ("16" in encoding)):
        train(path)
    assert_same(train(path, encoding=encoding), clean)


@pytest.mark.parametrize(
    ("byte", "found"), [(b"\xe9", "line 41 has the byte 0xe9"), (b"\0", "line 41")]
)
def test_a_stray_byte_is_located_and_can_be_ignored(byte, found, written, small_blocks, clean):
    path = written(as_text(LINES[:40]).encode() + byte + as_text(LINES[40:]).encode())
    with pytest.raises(InputError, match=f"corpus.txt .*{found}.*--encoding-errors"):
        train(path)
    assert_same(train(path, encoding_errors="ignore"), clean)


def test_case_is_kept_unless_it_is_folded(written):
    path = written("Été ÉTÉ été\n")
    assert train(path).words == ["ÉTÉ", "Été", "été"]
    assert train(path, lowercase=True).words == ["été"]


def test_folders_are_read_in_order_without_hidden_files_or_the_output(written, tmp_path, clean):
    first = written(as_text(LINES[:20]).rstrip(), "a.txt")
    second = written(gzip.compress(as_text(LINES[20:]).encode()), "b/part.gz")
    written(b"\0\1", ".DS_Store")
    written("", "empty.txt")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert_same(train([first, str(second)]), clean)
    for _ in range(2):
        assert_same(train(tmp_path, tmp_path / "vectors.txt"), clean)


@pytest.mark.parametrize("content", [TEXT, "3 2\na 1 2\n" + TEXT, "3 2\né " + TEXT], ids=range(3))
def test_an_output_never_replaces_a_text_in_the_corpus_folder(written, tmp_path, content):
    written(TEXT, "a.txt")
    text = written(content, "b.txt")
    with pytest.raises(InputError, match="would replace it"):
        train(tmp_path, text)
    assert text.read_bytes() == content.encode()


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.txt.gz"])
@pytest.mark.parametrize("shape", [(3, 1), (40, 4096)])
def test_earlier_vectors_are_replaced_but_never_trained_on(written, tmp_path, clean, name, shape):
    written(TEXT)
    table = np.random.default_rng(0).normal(size=shape)
    table[0] = 0
    hotloop.WordVectors([f"w{i}" for i in range(len(table))], table).save(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} holds vectors"):
        train(tmp_path)
    assert_same(train(tmp_path, tmp_path / name), clean)


def test_a_checkpoint_in_the_corpus_folder_is_resumed(written, tmp_path, clean):
    written(TEXT)
    for resume in (False, True):
        assert_same(train(tmp_path, checkpoint=tmp_path / "run", resume=resume), clean)


def test_other_formats_are_named_and_not_taken_for_an_encoding(written):
    archive, array = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("corpus.txt", TEXT)
    np.save(array, np.arange(9))
    cases = {
        "zip archive": archive.getvalue(),
        "uncompressed .npy": gzip.compress(array.getvalue()),
        "PDF": b"%PDF-1.4\n%\xe2\xe3\n" + TEXT.encode(),
        "twice": gzip.compress(gzip.compress(TEXT.encode())),
    }
    for message, content in cases.items():
        with pytest.raises(InputError, match=message):
            train(written(content), encoding_errors="replace")


@pytest.mark.parametrize(
    "content",
    [
        "".join(json.dumps({"id": 1, "text": " ".join(line)}) + "\n" for line in LINES),
        "".join(json.dumps(line) + "\r\n" for line in LINES).encode("utf-16"),
        gzip.compress(json.dumps({"text": TEXT * 99}).encode()),
        json.dumps([{"text": TEXT}], indent=2),
    ],
    ids=["objects", "lists", "one long line", "indented"],
)
def test_json_is_named_and_not_trained_on(content, written):
    with pytest.raises(InputError, match=r"corpus\.txt is JSON or JSON Lines"):
        train(written(content))


def test_text_that_only_starts_like_json_is_text(written):
    assert "object" in train(written('{"a": 1} is an object\n[1] is a citation\n'))


def test_rare_words_are_left_out_as_if_they_were_not_there(written):
    counts = Counter(word for line in LINES for word in line)
    common = [[word for word in line if counts[word] >= 15] for line in LINES]
    expected = train(common)
    assert 5 < len(expected) < len(counts)
    assert list(expected.counts) == sorted((n for n in counts.values() if n >= 15), reverse=True)
    assert_same(train(written(TEXT), min_count=15), expected)
    assert_same(train(LINES, max_vocab=len(expected)), expected)


@quick
@given(st.lists(st.text("ab é東 \t\r\n", max_size=30) | st.text("ab", min_size=7, max_size=18)))
def test_words_are_split_and_counted_as_python_does(texts):
    lexicon = Lexicon()
    ids = [lexicon.learn(text.encode()) for text in texts]
    words = lexicon.spell(np.arange(len(lexicon.counts)))
    assert dict(zip(words, lexicon.counts, strict=True)) == Counter(" ".join(texts).split())
    for text, found in zip(texts, ids, strict=True):
        expected = text.replace("\r", "\n").replace("\n", " | ").split()
        assert [words[i] if i >= 0 else "|" for i in found] == expected
        np.testing.assert_array_equal(lexicon.look_up(f"? {text}".encode()), found)


@quick
@given(st.lists(st.lists(st.integers(0, 9), max_size=12)), st.integers(1, 8), st.integers(1, 9))
def test_pieces_keep_lines_whole_and_depend_on_nothing_else(lines, size, parts):
    def cut(lines, parts):
        ids = np.array([i for line in lines for i in [*line, -1]], np.int32)
        return [piece.tolist() for piece in pieces(np.array_split(ids, parts), size)]

    def spelled(ids):
        return "".join(str(i) if i >= 0 else " " for i in ids).split()

    found = cut(lines, parts)
    assert found == cut(filter(None, lines), 1)
    assert all(0 < len(piece) <= size for piece in found)
    expected = [line[i : i + size] for line in lines for i in range(0, len(line), size)]
    assert [x for piece in found for x in spelled(piece)] == [spelled(x)[0] for x in expected]


def test_ids_in_every_form_train_as_their_words_do(tmp_path, clean, monkeypatch):
    import torch

    monkeypatch.setattr("hotloop._words._ids._BATCH", 50)
    lines = [[clean.index(word) for word in line] for line in LINES]
    flat = np.array([i for line in lines for i in [*line, 24]])
    padded = np.array([line + [24] * (60 - len(line)) for line in lines])
    np.save(tmp_path / "flat.npy", flat.astype(">u2"))
    np.save(tmp_path / "padded.npy", np.asfortranarray(padded))
    arrays = [flat, flat.tolist(), torch.tensor(flat), padded, padded[:, :12]]
    expected = train(lines, vocab=25)
    for corpus in [*arrays, tmp_path / "flat.npy", tmp_path / "padded.npy"]:
        assert_same(train(corpus, separator=24), expected)
    for corpus in (lines, [np.array(line, np.uint8) for line in [[], *lines]]):
        np.testing.assert_array_equal(train(corpus).vectors, clean.vectors)


def test_ids_keep_their_rows_in_a_tokenizers_vocabulary():
    ids = np.array([[100_276, 5, 70_000]] * 20 + [[9, 5, 5]])
    vectors = train(ids, vocab=100_277, min_count=2)
    assert vectors.to_torch().weight.shape == (100_277, 12)
    assert np.flatnonzero(vectors.vectors.any(axis=1)).tolist() == [5, 70_000, 100_276]
    assert {word for word, _ in vectors.most_similar(5)} == {70_000, 100_276}
    with pytest.raises(InputError, match="too rare"):
        vectors.most_similar(9)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr("hotloop._words._embed.train", lambda *_: pytest.fail("it trained"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "empty"),
        ("a.txt", "\ufeff \r\n\n", "empty"),
        ("a.txt", "one\nword\neach\n" * 9, "No line .* has two words"),
        ("a.txt", "all are rare", "Lower --min-count"),
        ("a.png", np.random.default_rng(0).bytes(5000), "binary file"),
        ("a.txt", "one two\nthree\0 four", "null character on line 2"),
        ("a.gz", FORMS["gz"][:-20], "cut short"),
        ("a.gz", FORMS["gz"][:30] + bytes(100), "damaged"),
        ("a.bz2", FORMS["bz2"][:-20], "cut short"),
        ("a.txt", TEXT.encode("utf-16")[:-1], "not utf-16 text"),
        ("a.npy", "1 2 3", "numpy.save"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, str) else "bytes",
)
def test_a_file_that_teaches_nothing_is_refused(name, content, message, written, no_training):
    path = written(content, name)
    with pytest.raises(InputError, match=message):
        train(path, path.with_name("vectors.txt"), min_count=5)
    assert list(path.parent.iterdir()) == [path]


def test_paths_that_cannot_serve_are_refused(written, tmp_path, no_training):
    path = written(TEXT)
    (tmp_path / "nothing").mkdir()
    np.save(tmp_path / "ids.npy", np.arange(9))
    for corpus, output, message in [
        (path, tmp_path / "missing" / "vectors.txt", "Can't write"),
        (path, path / "vectors.txt", "Can't write"),
        (path, tmp_path / ("v" * 300), "Can't write"),
        (path, tmp_path, "not a regular file"),
        (path, path, "both the corpus and an output"),
        (tmp_path / "absent.txt", None, "no file or folder"),
        (tmp_path / "nothing", None, "holds no files"),
        ("/dev/null", None, "pipe or a device"),
        (tmp_path, None, "one kind"),
        ([["new york", "city"]], tmp_path / "vectors.txt", "'new york' can't be stored"),
    ]:
        with pytest.raises(InputError, match=message):
            train(corpus, output)
    assert path.read_text("utf-8") == TEXT


@pytest.mark.parametrize(
    ("corpus", "options", "error", "message"),
    [
        ([], {}, InputError, "empty"),
        (np.zeros((0, 3), int), {}, InputError, "empty"),
        (iter(LINES), {}, InputTypeError, "only once"),
        (None, {}, InputTypeError, "NoneType"),
        (["the cat sat"], {}, InputError, "list of words"),
        ([["a", "b"], "a b"], {}, InputTypeError, r"corpus\[1\].*split"),
        ([["a", None]], {}, InputTypeError, "None"),
        ([["a", ["b"]]], {}, InputTypeError, "not a str"),
        ([[1, 2], [3, -100]], {}, InputError, r"corpus\[1\]\[1\] is -100"),
        (np.array([[1, 2], [7, 1]]), {"vocab": 7}, InputError, r"corpus\[1, 0\] is 7"),
        (np.array([1, 2**63], np.uint64), {}, InputError, r"corpus\[1\]"),
        (np.array([1, 2**31 - 2]), {"dim": 4096}, InputError, "GiB"),
        (np.array([1.0, 2.0]), {}, InputTypeError, "integers"),
        (np.zeros((2, 2, 2), int), {}, InputError, "shape"),
        (LINES, {"vocab": 9}, InputError, "for token ids"),
        (LINES, {"lowercase": True}, InputError, "for text files"),
        (LINES, {"encoding": "rot13"}, InputError, "no text encoding"),
        (LINES, {"dim": 0}, InputError, "dim is 0"),
        (LINES, {"window": 2.5}, InputTypeError, "window"),
        (LINES, {"lr": float("nan")}, InputError, "lr is nan"),
        (LINES, {"lr": 1e-5}, InputError, "Lower min_lr"),
        (LINES, {"resume": True}, InputError, "resume needs"),
    ],
)
def test_bad_arguments_are_named(corpus, options, error, message, no_training):
    with pytest.raises(error, match=message):
        hotloop.embed(corpus, **options)
