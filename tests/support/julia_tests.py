"""Run `julia/test/runtests.jl` on the Julia that hotloop would use. Arguments are passed on."""

import os
import sys

from hotloop import _toolchain

if __name__ == "__main__":
    _toolchain.find_enzyme()
    julia, package = _toolchain.find_julia(), _toolchain.julia_package()
    depots = _toolchain.depot_path(_toolchain.precompile(julia), julia)
    os.environ["JULIA_DEPOT_PATH"] = os.pathsep.join(depots)
    # The package itself is compiled already. The tests' other widths and types compile sooner so.
    options = ["--startup-file=no", "-O1", f"--project={package}"]
    script = package / "test" / "runtests.jl"
    os.execv(julia.executable, [julia.executable, *options, script, *sys.argv[1:]])
