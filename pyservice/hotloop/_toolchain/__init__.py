"""Finding or installing Julia and Enzyme, and precompiling HotLoop.jl.

Everything goes into the cache folder (`_folders`). Each slow step runs in a child process
(`_steps`) and leaves a small JSON record (`_records`), so a function whose work is already done
returns at once. Any step may be interrupted, or begun by several processes at the same time.
"""

from ._depot import compiled_depots, depot_path, has_extension, precompile
from ._enzyme import ENZYME_VERSION, Enzyme, find_enzyme
from ._folders import cache_folder, julia_package, tools_folder
from ._julia import find_julia, named_julia
from ._platform import check_platform, platform_name, processor
from ._probe import Julia
from ._records import digest, file_state, locked, read_record, replace_file, write_record
from ._steps import StepError, announce, run_step

__all__ = [
    "ENZYME_VERSION",
    "Enzyme",
    "Julia",
    "StepError",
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
    "julia_package",
    "locked",
    "named_julia",
    "platform_name",
    "precompile",
    "processor",
    "read_record",
    "replace_file",
    "run_step",
    "tools_folder",
    "write_record",
]
