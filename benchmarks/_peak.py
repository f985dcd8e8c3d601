"""The machine's measured peak."""

import os
import subprocess
from pathlib import Path

from hotloop import _toolchain


def gigaflops() -> float:
    """The sum of what the cores reach, all running `peak.jl` at once."""
    julia = _toolchain.find_julia()
    depots = _toolchain.depot_path(_toolchain.precompile(julia), julia)
    command = [julia.executable, "--startup-file=no", f"--project={_toolchain.julia_package()}"]
    command.append(str(Path(__file__).with_name("peak.jl")))
    variables = os.environ | {"JULIA_DEPOT_PATH": os.pathsep.join(depots)}
    children = [
        subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)
        for _ in os.sched_getaffinity(0)
    ]
    return sum(float(child.communicate()[0]) for child in children)
