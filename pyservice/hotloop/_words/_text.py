"""A corpus of text files."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from hotloop._arrays import Array
from hotloop._errors import InputError
from hotloop._words._files import blocks, decoded, is_json
from hotloop._words._lexicon import LONGEST_WORD, Lexicon
from hotloop._words._native import LINE_END
from hotloop._words._settings import Settings
from hotloop._words._vocabulary import Vocabulary, frequent, has_neighbours, ranked

# Julia splits at ASCII's spaces and line ends, so Unicode's become those.
_SPACES = "\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200C)))
_BREAKS = dict.fromkeys(_SPACES, " ") | dict.fromkeys("\x85\u2028\u2029", "\n")
_GAP = re.compile("[\0- ]")
# No normalisation shrinks this many characters to a word that is short enough to keep.
_TOO_LONG = 4 * LONGEST_WORD


class TextCorpus:
    def __init__(self, files: Sequence[Path], settings: Settings) -> None:
        self._files, self._settings = files, settings

    def count(self) -> Vocabulary:
        lexicon, paired, previous = Lexicon(), False, LINE_END
        for text in self._texts():
            ids = lexicon.learn(text)
            if not paired and len(ids):
                paired, previous = has_neighbours(ids, previous), ids[-1]
        kept = frequent(lexicon.counts, paired, self._settings)
        return ranked(lexicon.spell(kept), lexicon.counts[kept], self._settings)

    def read(self, vocabulary: Vocabulary) -> Iterator[Array]:
        lexicon = Lexicon()
        lexicon.learn(" ".join(vocabulary.words or ()).encode())
        return map(lexicon.look_up, self._texts())

    def _texts(self) -> Iterator[bytes]:
        """Normalised UTF-8, in parts that end between words."""
        settings = self._settings
        for path in self._files:
            parts = decoded(path, blocks(path), settings.encoding, settings.encoding_errors)
            if is_json(head := next(parts)):
                raise InputError(
                    f"{path} is JSON or JSON Lines, so its keys, quotes and escapes would become "
                    "words. Extract the text first, as in: jq -r .text FILE > corpus.txt"
                )
            for text in _whole_words(itertools.chain([head], parts)):
                text = text.lower() if settings.lowercase else text
                if text := unicodedata.normalize("NFC", text):
                    yield text.encode(errors="replace")


def _whole_words(parts: Iterator[str]) -> Iterator[str]:
    """Divide one file's text again, so that no part ends inside a word, and add a line end."""
    rest = ""
    for part in parts:
        if not part.isascii():
            for old, new in _BREAKS.items():
                part = part.replace(old, new)
        text = rest + part
        rest = text[-_TOO_LONG:]
        if gap := _GAP.search(rest[::-1]):
            rest = rest[len(rest) - gap.start() :]
            yield text[: len(text) - len(rest)]
        elif len(rest) == _TOO_LONG:
            # Both this and the next part hold enough of the word for it to be skipped.
            yield text
    yield rest + "\n"
