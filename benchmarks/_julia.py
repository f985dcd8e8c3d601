"""Running a benchmark's Julia half, on the Julia and the compiled package that hotloop uses."""

import os
import subprocess
from pathlib import Path

from hotloop import _toolchain


def command(script: Path) -> tuple[list[str], dict[str, str]]:
    """The start of the command that runs `script`, and its environment."""
    _toolchain.find_enzyme()
    julia = _toolchain.find_julia()
    depots = os.pathsep.join(_toolchain.depot_path(_toolchain.precompile(julia), julia))
    options = ["--startup-file=no", f"--project={_toolchain.julia_package()}"]
    return [julia.executable, *options, str(script)], os.environ | {"JULIA_DEPOT_PATH": depots}


def output(script: Path, *args: object) -> str:
    start, variables = command(script)
    return subprocess.check_output([*start, *map(str, args)], env=variables, text=True)
