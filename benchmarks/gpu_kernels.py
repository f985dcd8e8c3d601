"""Compile the GPU benchmark's programs for an H100, with no GPU, and count each step's launches.

It needs JAX's CUDA plug-in and NVIDIA's compiler, which `make kernels` installs. On a GPU, a small
step's time goes mostly to its launches, so these counts are the nearest thing to a timing.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks._measure import Contender
from benchmarks._setup import Setup
from benchmarks._workloads import STATED, WORKLOADS, ZOO

# What XLA asks a device about itself, as an H100 SXM with CUDA 12.9 would answer.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  driver_version: "12.9.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3350000000000
}
"""
# XLA's runtime is a list of *thunks*. These hold others, and launch nothing themselves.
_HOLDERS = ("While", "Conditional", "Sequential", "DynamicSliceFusion", "DynamicSlice")


class Counts(NamedTuple):
    kernels: int
    copies: int
    is_one_graph: bool
    """Whether XLA puts all of it in one command buffer, when given hotloop's options."""


def h100() -> Any:
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    from jax.experimental import topologies

    try:
        described = topologies.get_topology_desc("", "cuda", target_config=_H100, topology="1x1x1")
    except (NotImplementedError, RuntimeError) as error:
        raise SystemExit(f"This needs JAX's CUDA plug-in: run `make kernels`. {error}") from error
    return described.devices[0]


def compile_and_count(device: Any, module: str) -> Counts:
    from jax.interpreters import mlir
    from jaxlib.mlir import ir

    from hotloop._xla import clients

    with tempfile.TemporaryDirectory() as folder, mlir.make_ir_context():
        options = clients.compile_options(0, cuda=True, recorded=True)
        options.env_option_overrides += [
            ("xla_dump_to", folder),
            ("xla_gpu_autotune_level", 0),  # which picks among kernels by running them
            ("xla_gpu_disable_gpuasm_optimizations", True),  # which take time, and change no count
        ]
        devices = clients.jaxlib("xla_client").DeviceList((device,))
        device.client.compile(ir.Module.parse(module), devices, options)
        thunks, hlo, final = (
            next(Path(folder).glob(f"*{name}.txt")).read_text()
            for name in (".thunk_sequence", "gpu_after_optimizations", "after_thunk_passes")
        )
    launches = launches_per_step(thunks, _trip_counts(hlo))
    outermost = re.findall(r"^\d+: k(\w+)", final, re.M)
    copies = sum(n for kind, n in launches.items() if "Copy" in kind or "Memcpy" in kind)
    return Counts(launches.total() - copies, copies, outermost == ["CommandBuffer"])


def _trip_counts(hlo: str) -> Iterator[int]:
    """Those of a module's loops, in the order in which they start, or 0 where it isn't fixed."""
    bodies = {x[1]: x[0] for x in re.finditer(r"^(ENTRY|%\S+) .*?^}", hlo, re.S | re.M)}

    def within(name: str) -> Iterator[int]:
        for body, rest in re.findall(r" while\(.*body=(%[\w.\-]+)(.*)", bodies[name]):
            known = re.search(r'"known_trip_count":{"n":"(\d+)"', rest)
            yield int(known[1]) if known else 0
            yield from within(body)

    return within("ENTRY")


def launches_per_step(thunks: str, trips: Iterator[int]) -> Counter[str]:
    """Count, by kind, what the outermost loop launches in one pass, or all if there is no loop."""
    looped, everything = Counter[str](), Counter[str]()
    loops: list[tuple[int, int]] = []  # each open one's indentation, and its passes in a step
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", thunks, re.M):
        loops = [x for x in loops if x[0] < len(indent)]
        if kind == "While":
            count = next(trips)
            if loops and not count:
                raise SystemExit("A loop within a step has no fixed count, so it can't be counted.")
            loops.append((len(indent), loops[-1][1] * count if loops else 1))
        elif kind not in _HOLDERS:
            (looped if loops else everything)[kind] += loops[-1][1] if loops else 1
    return looped or everything


def module_of(contender: Contender) -> str:
    """hotloop's StableHLO for a GPU, of the program that a run on the native engine ends with."""
    from hotloop._bridge import RawCall

    with mock.patch.object(RawCall, "__init__", autospec=True, side_effect=RawCall.__init__) as new:
        contender.run()
    forms = new.call_args.args[1].stablehlo(tf32=False, cpu=False).forms
    return forms.get("once", forms["loop"])


def rows_of(name: str, device: Any) -> Iterator[list[str]]:
    """A row for each of hotloop's contenders, beside the form of JAX with the fewest kernels."""
    contenders = WORKLOADS[name].build(Setup(peers=frozenset({"torch"})))
    jax = min(compile_and_count(device, x.module()) for x in contenders.values() if x.module)
    for label, contender in contenders.items():
        if label.startswith("hotloop"):
            ours = compile_and_count(device, module_of(contender))
            yield [
                f"{name}, torch code under `fuse`" if "fuse" in label else name,
                *(f"{n:,}" for n in (ours.kernels, jax.kernels, ours.copies, jax.copies)),
                "yes" if ours.is_one_graph else "no",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_kernels", description=__doc__)
    parser.add_argument("workload", nargs="*", help="default: all that benchmarks/gpu.py times")
    parser.add_argument("--write", action="store_true", help="put the table in the docs")
    args = parser.parse_args()
    if unknown := [name for name in args.workload if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if args.write and args.workload:
        parser.error("--write needs the whole table")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import jax

    from benchmarks import _publish, _report

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    device, rows = h100(), []
    for name in args.workload or [*STATED, *ZOO]:
        for row in rows_of(name, device):
            print(*row, sep=" | ", file=sys.stderr, flush=True)
            rows.append(row)
    headings = ["Workload", "Kernels", "JAX's", "Copies", "JAX's", "One CUDA graph"]
    print(table := f"{_report.markdown(headings, rows)}\n\nWith jaxlib {jax.lib.__version__}.")
    if args.write:
        _publish.replace_block("kernels", table, _publish.ROOT / "docs" / "guides" / "xla.md")


if __name__ == "__main__":
    main()
