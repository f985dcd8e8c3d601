"""Finding or installing Julia and Enzyme, and precompiling HotLoop.jl.

Each function here returns at once, with no child process, when its work is already in the cache.
"""

from ._depot import compiled_depots, depot_path, has_extension, precompile
from ._enzyme import ENZYME_VERSION, Enzyme, find_enzyme
from ._folders import cache_folder, julia_package, tools_folder
from ._julia import find_julia, julia_named_by
from ._platform import check_platform, platform_name, processor
from ._probe import Julia
from ._records import digest, file_state, locked, read_record, write_record
from ._steps import announce, run_step

__all__ = [
    "ENZYME_VERSION",
    "Enzyme",
    "Julia",
    "announce",
    "cache_folder",
    "check_platform",
    "compiled_depots",
    "depot_path",
    "digest",
    "file_state",
    "find_enzyme",
    "find_julia",
    "has_extension",
    "julia_named_by",
    "julia_package",
    "locked",
    "platform_name",
    "precompile",
    "processor",
    "read_record",
    "run_step",
    "tools_folder",
    "write_record",
]
