"""Test the XLA back end on a GPU, and time it beside JAX and torch with CUDA graphs.

The GPU's machine needs torch, JAX, optax, safetensors and pytest, and neither Julia nor a network.
Run this with --export where Julia is, copy the clone with its exported/ folder, and run it there.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "exported"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/gpu.py", description=__doc__)
    add = parser.add_argument
    add("--export", action="store_true", help="fill exported/, by a short run on the CPU")
    add("--cpu", action="store_true", help="rehearse on the CPU, with exported/ and no Julia")
    add("--rounds", type=int, default=5, help="timed runs of each contender (default: 5)")
    args = parser.parse_args()
    device = "cpu" if args.export or args.cpu else "cuda"
    paths = [str(ROOT / "pyservice"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "JAX_PLATFORMS": device,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # for JAX, which shares the card with the others
        "HOTLOOP_PROGRAMS": str(PROGRAMS),
        "HOTLOOP_RECORD_PROGRAMS": str(int(args.export)),
        "HOTLOOP_TEST_DEVICE": device,
    }
    if args.export:
        for stale in PROGRAMS.glob("*.zip"):
            stale.unlink()
    elif not PROGRAMS.is_dir():
        parser.error(f"{PROGRAMS} is missing. Fill it with --export on a machine that has Julia.")
    if device == "cuda" and shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"], check=False)

    # The benchmark runs even if a test fails: time on a GPU is short, and it checks its answers.
    timing = ["--check"] if args.export else ["--rounds", str(args.rounds)]
    commands = [
        ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/xla/test_device.py"],
        ["benchmarks", "--device", device, "--no-native", *timing],
    ]
    statuses = [
        subprocess.run([sys.executable, "-m", *x], cwd=ROOT, env=environment).returncode
        for x in commands
    ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
