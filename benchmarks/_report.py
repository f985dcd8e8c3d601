"""Results as Markdown."""

import os
import platform
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch

from benchmarks._measure import Setup
from hotloop import _bridge


def table(results: Mapping[str, Mapping[str, list[float]]]) -> str:
    """A row for each workload and contender. The fastest form of JAX sets the ratio."""
    lines = [
        "| workload | contender | µs per step | fastest – slowest | speed ÷ JAX's |",
        "| --- | --- | ---: | ---: | ---: |",
    ]
    for workload, contenders in results.items():
        jax = min(median(times) for name, times in contenders.items() if name.startswith("JAX"))
        for name, times in contenders.items():
            spread = f"{min(times):,.1f} – {max(times):,.1f}"
            middle = median(times)
            lines.append(
                f"| {workload} | {name} | {middle:,.1f} | {spread} | {jax / middle:.2f}× |"
            )
    return "\n".join(lines)


def setting(setup: Setup, rounds: int) -> str:
    """What the figures were measured on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "numpy"))
    if not setup.native:
        device = _processor() if setup.device == "cpu" else torch.cuda.get_device_name()
        return f"Medians of {rounds} rounds, float32. {device}. {libraries}."
    engine = _bridge.info()
    return (
        f"Medians of {rounds} rounds, float32. {_processor()}, {cores} cores, "
        f"{32 * int(engine['vector_width'])}-bit vectors.\n"
        f"Threads: hotloop {engine['threads']}, torch {torch.get_num_threads()}, JAX its default.\n"
        f"Python {platform.python_version()}, Julia {engine['julia']}, {libraries}."
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
