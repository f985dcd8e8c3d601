"""Finding or installing Julia and Enzyme, and precompiling HotLoop.jl.

Everything goes into the cache folder (`_folders`). Each slow step runs in a child process
(`_steps`) and leaves a small JSON record (`_records`), so a function whose work is already done
returns at once. Any step may be interrupted, or begun by several processes at the same time.
`_contents` lists and prunes the cache, and `_usage` keeps it from removing what a process uses.
"""

from ._contents import Entry, entries
from ._depot import (
    Depot,
    compiled_depots,
    depot_path,
    has_extension,
    precompile,
    precompile_quickly,
    quick_packages,
    starts_quickly,
)
from ._enzyme import ENZYME_VERSION, Enzyme, enzyme_obstacle, find_enzyme, offer_enzyme
from ._folders import cache_folder, julia_package, tools_folder
from ._julia import find_julia, named_julia
from ._platform import check_platform, platform_name, processor
from ._probe import Julia
from ._records import digest, file_state, locked, read_record, replace_file, write_record
from ._steps import StepError, announce, run_step
from ._usage import hold

__all__ = [
    "ENZYME_VERSION",
    "Depot",
    "Entry",
    "Enzyme",
    "Julia",
    "StepError",
    "announce",
    "cache_folder",
    "check_platform",
    "compiled_depots",
    "depot_path",
    "digest",
    "entries",
    "enzyme_obstacle",
    "file_state",
    "find_enzyme",
    "find_julia",
    "has_extension",
    "hold",
    "julia_package",
    "locked",
    "named_julia",
    "offer_enzyme",
    "platform_name",
    "precompile",
    "precompile_quickly",
    "processor",
    "quick_packages",
    "read_record",
    "replace_file",
    "run_step",
    "starts_quickly",
    "tools_folder",
    "write_record",
]
