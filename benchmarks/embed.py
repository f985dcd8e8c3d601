"""`hotloop embed` beside gensim, as whole commands, on Debian's dict-gcide.

apt-get install dict-gcide
python -m benchmarks.embed
"""

import argparse
import gzip
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

SETTINGS = {"dim": 100, "window": 5, "negative": 5, "min-count": 5, "epochs": 5, "sample": 1e-3}
WORD_PAIRS = {"WordSim-353": "wordsim353.tsv", "SimLex-999": "simlex999.txt"}

_GENSIM = """
from gensim.models import Word2Vec
Word2Vec(
    corpus_file={corpus!r}, sg=1, vector_size={dim}, window={window}, negative={negative},
    min_count={min-count}, epochs={epochs}, sample={sample}, workers={threads}, seed={seed},
).wv.save_word2vec_format({output!r})
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def prepare(dictionary: Path, corpus: Path) -> None:
    """One paragraph a line, in lower-case letters, without the notes on sources and sounds."""
    notes = re.compile(r"\\[^\\]*\\|\[[^\]]*(?:Webster|WordNet|PJC)[^\]]*\]")
    draft, paragraph = corpus.with_suffix(".partial"), []
    with gzip.open(dictionary, "rt", encoding="latin-1") as lines, draft.open("w") as output:
        for line in lines:
            paragraph.append(line)
            if line.isspace():
                if words := re.findall("[a-z]+", notes.sub(" ", "".join(paragraph)).lower()):
                    print(*words, file=output)
                paragraph.clear()
    draft.replace(corpus)


def command(tool: str, corpus: Path, output: Path, **settings: float) -> list[str]:
    settings = SETTINGS | settings
    if tool == "gensim":
        names = {"corpus": str(corpus), "output": str(output), **settings}
        return [sys.executable, "-c", _GENSIM.format_map(names)]
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "hotloop", "embed", str(corpus), "-o", str(output), "-q", *flags]


def measure(arguments: list[str]) -> Cost:
    start = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {arguments}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss / 1024)


def correlations(path: Path) -> list[float]:
    """Spearman's ρ with people's judgements, as gensim reads the file and computes it."""
    # Imported late, since a child's peak memory starts from its parent's.
    from gensim.models import KeyedVectors
    from gensim.test.utils import datapath

    vectors = KeyedVectors.load_word2vec_format(path)
    return [vectors.evaluate_word_pairs(datapath(name))[1][0] for name in WORD_PAIRS.values()]


def memory_by_size(corpus: Path, threads: int) -> dict[int, float]:
    """Peak memory on copies of the corpus in one file. The vocabulary is the same for each."""
    repeated, output, peaks = corpus.with_name("repeated.txt"), corpus.with_name("repeated.vec"), {}
    for copies in (1, 10):
        with repeated.open("wb") as file:
            for _ in range(copies):
                with corpus.open("rb") as source:
                    shutil.copyfileobj(source, file)
        settings = {"min-count": SETTINGS["min-count"] * copies, "epochs": 1, "threads": threads}
        peaks[copies] = measure(command("hotloop", repeated, output, **settings)).peak_mib
    repeated.unlink()
    output.unlink()
    return peaks


def report(costs: dict[str, list[Cost]], outputs: dict[str, list[Path]]) -> None:
    print("| Command | Seconds | Range | CPU seconds | Peak MiB |", " | ".join(WORD_PAIRS), "|")
    print("| --- |" + " ---: |" * (4 + len(WORD_PAIRS)))
    medians = {}
    for tool, runs in costs.items():
        medians[tool] = median = Cost(*map(statistics.median, zip(*runs, strict=True)))
        scores = zip(*map(correlations, outputs[tool]), strict=True)
        print(
            f"| {tool} | {median.seconds:.1f} | {min(runs).seconds:.1f}–{max(runs).seconds:.1f} "
            f"| {median.cpu_seconds:.1f} | {median.peak_mib:.0f} |",
            " | ".join(f"{statistics.mean(score):.3f}" for score in scores),
            "|",
        )
    print(f"\nSpeed: {medians['gensim'].seconds / medians['hotloop'].seconds:.2f}× gensim's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dictionary", type=Path, default="/usr/share/dictd/gcide.dict.dz")
    parser.add_argument("--data", type=Path, default="runs/embed", help="for corpus and vectors")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="each has a seed of its own")
    parser.add_argument("--no-memory", action="store_true", help="skip ten times the corpus")
    arguments = parser.parse_args()

    folder, threads = arguments.data, arguments.threads
    corpus = folder / "gcide.txt"
    if not corpus.exists():
        if not arguments.dictionary.exists():
            raise SystemExit(f"{arguments.dictionary} is missing. Run: apt-get install dict-gcide")
        folder.mkdir(parents=True, exist_ok=True)
        prepare(arguments.dictionary, corpus)

    # Untimed, so that neither pays for installing, compiling or a cold disk.
    sample = folder / "sample.txt"
    with corpus.open("rb") as file:
        sample.write_bytes(file.read(100_000))
    costs: dict[str, list[Cost]] = {"hotloop": [], "gensim": []}
    for tool in costs:
        measure(command(tool, sample, folder / "sample.vec", threads=threads, seed=0))

    seeds = range(1, arguments.rounds + 1)
    outputs = {tool: [folder / f"{tool}-{seed}.vec" for seed in seeds] for tool in costs}
    for seed in seeds:
        for tool, runs in costs.items():
            output = outputs[tool][seed - 1]
            runs.append(measure(command(tool, corpus, output, threads=threads, seed=seed)))
    peaks = {} if arguments.no_memory else memory_by_size(corpus, threads)

    print(f"{corpus.stat().st_size / 1e6:.1f} MB, {threads} threads, {SETTINGS}\n")
    report(costs, outputs)
    for copies, peak in peaks.items():
        print(f"Peak memory at {copies}× the corpus: {peak:.0f} MiB.")


if __name__ == "__main__":
    main()
