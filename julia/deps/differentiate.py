"""Run Enzyme's passes on MLIR modules.

Usage: python differentiate.py ENZYME_LIBRARY PIPELINE. The modules come on standard input and
leave on standard output, each followed by a NUL byte. Only the standard library is needed.
"""

import importlib.machinery
import importlib.util
import resource
import sys


def main(library: str, pipeline: str) -> None:
    # A crash here is reported by the parent, and needs no core file in the user's folder.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    loader = importlib.machinery.ExtensionFileLoader("enzyme_call", library)
    enzyme = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec("enzyme_call", loader, origin=library)
    )
    loader.exec_module(enzyme)
    for module in sys.stdin.read().split("\0")[:-1]:
        _, derived = enzyme.run_pass_pipeline([], module, pipeline)
        sys.stdout.write(derived + "\0")


if __name__ == "__main__":
    main(*sys.argv[1:])
