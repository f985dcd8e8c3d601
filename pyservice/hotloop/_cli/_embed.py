"""Train word vectors on a corpus, by skip-gram with negative sampling."""

import argparse
import inspect
import signal
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .._interrupts import Handler, handling
from .._words._embed import checkpoint_path, embed
from .._words._files import ENCODING_ERRORS
from .._words._model import load_model

_NUMBERS: dict[str, tuple[type, str]] = {
    "dim": (int, "numbers in a vector"),
    "window": (int, "most words on each side that are neighbours"),
    "negative": (int, "noise words for each neighbour"),
    "min_count": (int, "words that occur less often are left out"),
    "max_vocab": (int, "keep only this many of the commonest words"),
    "epochs": (int, "passes over the corpus, those before a resumption included"),
    "sample": (float, "words more frequent than about this are thinned out; 0 keeps all"),
    "lr": (float, "learning rate at the start"),
    "min_lr": (float, "learning rate at the end"),
    "seed": (int, "with --threads 1, a seed gives the same vectors each time"),
    "threads": (int, "threads that train (default: all cores)"),
    "vocab": (int, "for token ids: rows of the table (default: the highest id + 1)"),
    "separator": (int, "for token ids: the id that ends a line"),
    "save_every": (float, "seconds between checkpoints"),
}


def add_encoding_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how text files are decoded."""
    parser.add_argument("--encoding", help="of text that has no byte-order mark (default: utf-8)")
    parser.add_argument(
        "--encoding-errors", choices=ENCODING_ERRORS, help="what to do with bytes that don't fit it"
    )


def say(line: str) -> None:
    """Print a line, as UTF-8 if the terminal's encoding can't represent its words or paths."""
    try:
        print(line)
    except UnicodeEncodeError:
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{line}\n".encode(errors="backslashreplace"))


def configure(parser: argparse.ArgumentParser) -> None:
    # An option that is not given stays None, so that a resumed run keeps its own.
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    parser.add_argument(
        "corpus",
        metavar="CORPUS",
        nargs="+",
        type=Path,
        help="text files (plain, .gz, .bz2 or .xz), .npy files of token ids, or folders of them",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the file of vectors")
    parser.add_argument("--binary", **switch, help="write word2vec's binary format, as .bin does")
    parser.add_argument("--checkpoint", type=Path, help="save the run here, also when it finishes")
    parser.add_argument("--resume", **switch, help="continue from the checkpoint")
    parser.add_argument("--lowercase", **switch, help="fold the text to lower case")
    add_encoding_options(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress bar")
    defaults = inspect.signature(embed).parameters
    for name, (kind, text) in _NUMBERS.items():
        default = defaults[name].default
        described = text if default is None else f"{text} (default: {default:g})"
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=described)


def _signals_as_interrupts() -> AbstractContextManager[None]:
    """Make SIGTERM and a closing terminal stop the run as Ctrl-C does, so that it is saved."""

    def hang_up(*_: object) -> None:
        # A closing terminal may send a second one, which would cut the save short.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise KeyboardInterrupt

    handlers: dict[signal.Signals, Handler] = {signal.SIGTERM: signal.default_int_handler}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup the run goes on
        handlers[signal.SIGHUP] = hang_up
    return handling(handlers)


def run(arguments: argparse.Namespace) -> int:
    names, start = inspect.signature(embed).parameters, time.monotonic()
    options = {name: x for name, x in vars(arguments).items() if name in names and x is not None}
    store = checkpoint_path(arguments.output, arguments.checkpoint)
    if arguments.resume and store and store.exists():
        options = load_model(store).settings._asdict() | options
    try:
        with _signals_as_interrupts():
            vectors = embed(**options, progress=not arguments.quiet)
    except KeyboardInterrupt:
        if store and store.exists():
            say(f"Stopped and saved in {store}. Run the same command with --resume to go on.")
        else:
            print("Stopped before training began.")
        return 130
    rows, dim = vectors.vectors.shape
    loss = f" The last epoch's loss was {vectors.losses[-1]:.3f}." if vectors.losses else ""
    seconds = time.monotonic() - start
    say(f"Wrote {rows:,} vectors of {dim} numbers to {arguments.output} in {seconds:.1f} s.{loss}")
    return 0
