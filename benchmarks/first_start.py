"""The README's first example from an empty cache, with Julia's download, and then once more.

    python -m benchmarks.first_start

The cache is a temporary folder, and a Julia on PATH is hidden. With `--doctor`, the run goes on to
compile everything, which takes some minutes, and times the example a third time.
"""

import argparse
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"


def environment(cache: Path) -> dict[str, str]:
    """The variables of someone who has set nothing, and has no Julia."""
    ours = ("HOTLOOP_", "JULIA_", "PYTHON_JULIA", "OMP_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    path = (x for x in os.get_exec_path() if not shutil.which("julia", path=x))
    return kept | {"HOTLOOP_CACHE": str(cache), "PATH": os.pathsep.join(path)}


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(label: str, arguments: list[str], cache: Path) -> list[str]:
    start, used = time.perf_counter(), processor_seconds()
    subprocess.run([sys.executable, *arguments], env=environment(cache), check=True)
    seconds, used = time.perf_counter() - start, processor_seconds() - used
    size = sum(path.lstat().st_blocks for path in cache.rglob("*")) * 512
    return [label, f"{seconds:.1f}", f"{used:.1f}", f"{size / 1e9:.2f}"]


def main() -> None:
    from benchmarks import _publish, _report

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--doctor", action="store_true", help="also time `hotloop doctor`")
    parser.add_argument("--cache", type=Path, help="fill this folder, and keep it")
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()

    example = ["-c", re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[0]]
    runs = {"The example, from an empty cache": example, "The example again": example}
    if args.doctor:
        runs |= {"`hotloop doctor`": ["-m", "hotloop", "doctor"], "The example after that": example}
    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        rows = [measure(label, arguments, cache) for label, arguments in runs.items()]
    table = _report.markdown(["Run", "Seconds", "Processor seconds", "Cache, GB"], rows)
    print(table)
    if args.write:
        _publish.replace_block("first-start", table, README.parent / "docs/guides/install.md")


if __name__ == "__main__":
    main()
