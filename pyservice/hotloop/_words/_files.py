"""Finding files, and reading them in blocks, whatever their compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path

from hotloop._errors import InputError, InputTypeError

BLOCK_BYTES = 1 << 18
ENCODING_ERRORS = ("strict", "replace", "ignore")

_COMPRESSIONS = {
    re.compile(rb"\x1f\x8b"): gzip.open,
    re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"): bz2.open,
    re.compile(rb"\xfd7zXZ\0"): lzma.open,
}
# These can pass for text in the wrong encoding, or call for advice of their own.
_FORMATS = {
    rb"PK\x03\x04": "a zip archive, as .npz and .docx files are too. Take the text or .npy out",
    rb"\x93NUMPY": (
        "an array that numpy.save wrote. Token ids must be in an uncompressed .npy file, and a "
        "table of vectors goes to WordVectors(words, table)"
    ),
    rb"%PDF-[12]\.": "a PDF. Extract its text first",
    rb"PAR1\x15": "a Parquet table. Write its text to a file first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
    rb"\x1f\x8b\x08": "compressed twice. Unpack it once",
    rb"\xba\x16\x4f\x2f": (
        "a fastText model. Use the .vec file that comes with it, or convert it with "
        "gensim.models.fasttext.load_facebook_vectors(path).save_word2vec_format(new_path)"
    ),
    rb"\x80[\x02-\x05].{1,24}gensim\.": (
        "a model that gensim's save() wrote. Load it with gensim, and write its vectors with "
        "save_word2vec_format"
    ),
    rb"\x80[\x02-\x05]": "a Python pickle, which is not opened because that could run its code",
}
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_JSON_LINE = re.compile(
    rf"\s*(?:(?:\[\s*)?{{\s*{_STRING}\s*:|\[\s*(?:{_STRING}\s*[,\]]|[0-9]+\s*,))"
)
_INDENTED_JSON = re.compile(rf"\s*(?:\[\s*)?{{[ \t]*[\r\n]\s*{_STRING}\s*:")
_WORD2VEC_HEADER = re.compile(rb"[0-9]{1,18} ([1-9][0-9]{0,4})\n")
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def check_encoding(encoding: object) -> str | None:
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise InputTypeError(f"encoding is {encoding!r}, but it must be a name, such as 'cp1252'.")
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"encoding is {encoding!r}, which is no text encoding that Python knows. "
            "Try utf-8, cp1252, latin-1 or utf-16-le."
        ) from None
    return codecs.lookup(encoding).name


def corpus_files(paths: Sequence[Path], outputs: Collection[Path]) -> list[Path]:
    """List the named files and those in named folders, leaving out hidden files and `outputs`."""
    ours = {os.path.realpath(path) for path in outputs}
    files: list[Path] = []
    for path in paths:
        if os.path.isdir(path):
            with _reading(path):
                found = [x for x in _walk(path, set()) if _is_corpus(x, path, ours)]
            if not found:
                raise InputError(f"The folder {path} holds no files, so the corpus is empty.")
            files += found
        elif os.path.realpath(path) in ours:
            raise InputError(f"{path} is both the corpus and an output. Name another output.")
        else:
            files.append(path)
    for path in files:
        if not os.path.exists(path):
            name = str(path)
            hint = " A sentence goes in as a list of words." if " " in name else ""
            raise InputError(f"There is no file or folder {name[:200]!r}.{hint}")
        if not os.path.isfile(path):
            raise InputError(
                f"{path} is a pipe or a device, but the corpus is read once for each epoch. "
                "Save it to a file, which may be compressed."
            )
    return files


def _is_corpus(path: Path, folder: Path, ours: Collection[str]) -> bool:
    """Whether to train on a file found in `folder`. An output may replace only an earlier one."""
    is_ours = os.path.realpath(path) in ours
    if not os.path.isfile(path):
        return not is_ours
    with contextlib.closing(blocks(path)) as source:
        head = next(source, b"")
    is_result = head[4:9] == b"\0\0\0\0{" or _is_word2vec(head)  # the first is a checkpoint
    if is_ours and head and not is_result:
        raise InputError(
            f"{path} is in the corpus folder {folder}, and writing the output would replace it. "
            "Name another output."
        )
    if is_result and not is_ours:
        raise InputError(
            f"{path} holds vectors, but is in the corpus folder {folder}. Move it out, or name "
            "the corpus's files one by one."
        )
    return not is_ours


def _is_word2vec(head: bytes) -> bool:
    """Whether a file's first block is a header and then records as we write them."""
    if not (header := _WORD2VEC_HEADER.match(head)):
        return False
    dim, records = int(header[1]), head[header.end() :]
    for numbers in (rb"( [-+.0-9eE]+){%d}" % dim, rb" .{%d}" % (4 * dim)):
        whole = re.match(rb"([^ \n]+%s\n)+" % numbers, records, re.DOTALL)
        # A full block may end within a record, which is far shorter than half of it.
        least = len(records) // 2 if len(head) == BLOCK_BYTES else len(records)
        if whole and whole.end() >= least:
            return True
    return False


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    seen.add(os.path.realpath(folder))
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            yield entry
        elif os.path.realpath(entry) not in seen:
            yield from _walk(entry, seen)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(
                f"Could not read {error.filename or path}: {error.strerror}."
            ) from error
        raise InputError(f"{path} is cut short or damaged ({error}). Use another copy.") from error


def blocks(path: Path) -> Generator[bytes, None, None]:
    """A file's bytes, unpacked if they are gzip, bzip2 or xz."""
    with _reading(path), contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        head, read = file.peek(10), file.read
        for magic, unpack in _COMPRESSIONS.items():
            if magic.match(head):
                read = stack.enter_context(unpack(file)).read  # type: ignore[operator]
        while block := read(BLOCK_BYTES):
            yield block


def decoded(
    path: Path,
    source: Iterator[bytes],
    encoding: str | None,
    errors: str = "strict",
    *,
    verbatim: bool = False,
) -> Iterator[str]:
    """Yield the text of `source`, which `path` holds. A byte-order mark overrules `encoding`.

    A binary file is refused and later marks are dropped, unless the text is wanted `verbatim`.
    """
    block, lines = next(source, b""), 1
    for magic, advice in _FORMATS.items():
        if not verbatim and re.match(magic, block, re.DOTALL):
            raise InputError(f"{path} is a binary file: it is {advice}.")
    marked = next((name for mark, name in _MARKS.items() if block.startswith(mark)), None)
    encoding = marked or encoding or "utf-8"
    if not verbatim and _is_binary(block) and not encoding.startswith(("utf-16", "utf-32")):
        raise InputError(_not_text(path, block))
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            raise InputError(_undecodable(path, encoding, lines, error)) from error
        if not verbatim and "\0" in text and errors == "strict":
            line = lines + text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{path} has a null character on line {line:,}, so it is binary or damaged. "
                "If the rest is text, pass --encoding-errors ignore."
            )
        # Files that were joined end to end have marks in the middle.
        yield text if verbatim else text.replace("\ufeff", "")
        if not block:
            return
        block, lines = next(source, b""), lines + text.count("\n")


def is_json(head: str) -> bool:
    """Whether a text that starts with `head` is JSON or JSON Lines."""
    lines = [line for line in re.split("[\r\n]+", head, maxsplit=5)[:5] if line.strip()]
    if len(lines) > 1 and not head.endswith("\n"):
        lines.pop()  # it may be cut anywhere
    is_lines = bool(lines) and all(map(_JSON_LINE.match, lines))
    return is_lines or bool(_INDENTED_JSON.match(head))


def _is_binary(block: bytes) -> bool:
    """Whether it has more control characters than a few strays."""
    controls = len(block) - len(block.translate(None, bytes(range(9))))
    return b"\0" in block and controls > 1 + len(block) // 100


def _not_text(path: Path, block: bytes) -> str:
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        with contextlib.suppress(UnicodeError):
            text = codecs.getincrementaldecoder(encoding)().decode(block)
            if " " in text and not re.search("[\0-\x08]", text):
                return f"{path} looks like {encoding} with no mark. Pass --encoding {encoding}."
    return (
        f"{path} is a binary file, not text. Text may be compressed with gzip, bzip2 or xz; "
        "unpack a zip or tar archive first. For UTF-16 with no mark, pass --encoding utf-16-le."
    )


def _undecodable(path: Path, encoding: str, lines: int, error: UnicodeError) -> str:
    found = str(error)
    if isinstance(error, UnicodeDecodeError):
        line = lines + error.object[: error.start].decode(error.encoding, "replace").count("\n")
        found = f"line {line:,} has the byte 0x{error.object[error.start]:02x}"
    return (
        f"{path} is not {encoding} text: {found}. If it is text, name its encoding, as in "
        "--encoding cp1252, or pass over such bytes with --encoding-errors replace."
    )
