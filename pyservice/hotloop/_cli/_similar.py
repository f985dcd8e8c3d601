"""List the words nearest to a word, or to a sum of words, with their cosines."""

import argparse
from pathlib import Path

from .._words import WordVectors
from ._embed import add_encoding_options, say


def _word(argument: str) -> str:
    # In an ASCII locale, Python leaves the bytes of other letters undecoded.
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "vectors", metavar="VECTORS", type=Path, help="a word2vec or GloVe file, or a checkpoint"
    )
    parser.add_argument("words", metavar="WORD", nargs="+", type=_word, help="words to add up")
    parser.add_argument(
        "--minus", metavar="WORD", nargs="+", type=_word, default=(), help="words to subtract"
    )
    parser.add_argument("-n", "--topn", type=int, default=10, help="words to list (default: 10)")
    add_encoding_options(parser)


def run(arguments: argparse.Namespace) -> int:
    vectors = WordVectors.load(
        arguments.vectors,
        encoding=arguments.encoding,
        encoding_errors=arguments.encoding_errors or "strict",
    )
    for word, cosine in vectors.most_similar(arguments.words, arguments.minus, arguments.topn):
        say(f"{cosine:.4f}\t{word}")
    return 0
