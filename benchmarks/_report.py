"""Results as Markdown."""

import operator
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import torch

from benchmarks._setup import Setup
from hotloop import _bridge

Times = Mapping[str, list[float]]


class Result(NamedTuple):
    times: Times
    first_seconds: Mapping[str, float]
    flops: int


Results = Mapping[str, Result]

_LIBRARIES = {"jax": "jax", "torch": "torch", "stable_baselines3": "stable-baselines3"}
_LIBRARIES |= {"sbx": "sbx-rl"}


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> str:
    """A table whose first `words` columns are text, and the rest numbers."""
    rules = ["---" if index < words else "---:" for index in range(len(headings))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rules, *rows])


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1}f}"


def spread(values: Sequence[float]) -> str:
    return f"{number(median(values))} ({number(min(values))}–{number(max(values))})"


def fastest(times: Times, prefix: str | tuple[str, ...]) -> list[float]:
    """The times of the fastest contender whose name starts with `prefix`."""
    return min((each for name, each in times.items() if name.startswith(prefix)), key=median)


def speed_over(times: Times, prefix: str | tuple[str, ...], name: str = "hotloop") -> float:
    """The median of the rounds' ratios, from which most of the machine's drift cancels."""
    return median(map(operator.truediv, fastest(times, prefix), times[name]))


def _of_peak(result: Result, name: str, peak: float) -> str:
    share = result.flops / median(result.times[name]) / 1e3 / peak
    return f"{share:.0%}" if share else ""


def _standing(result: Result, name: str, peak: float) -> tuple[str, str]:
    """A contender's speed relative to JAX, and its share of the peak."""
    return f"{speed_over(result.times, 'JAX', name):.2f}×", _of_peak(result, name, peak)


def table(results: Results, peak: float) -> str:
    """A row for each workload and contender. The fastest form of JAX sets the ratio."""
    rows = [
        [workload, name, spread(own), *_standing(result, name, peak)]
        for workload, result in results.items()
        for name, own in result.times.items()
    ]
    return markdown(["Workload", "Contender", "µs per step", "Speed ÷ JAX's", "Of peak"], rows, 2)


def summary(results: Results, peak: float) -> str:
    """A row for each workload."""
    rows = [
        [
            workload,
            spread(result.times["hotloop"]),
            spread(fastest(result.times, "JAX")),
            *_standing(result, "hotloop", peak),
        ]
        for workload, result in results.items()
    ]
    return markdown(["Workload", "hotloop, µs", "JAX, µs", "Speed ÷ JAX's", "Of peak"], rows)


def leads(results: Results) -> dict[str, float]:
    """hotloop's speed over that of the faster of JAX and eager torch."""
    return {name: speed_over(x.times, ("JAX", "torch eager")) for name, x in results.items()}


def range_of_leads(results: Results) -> str:
    ratios = list(leads(results).values())
    return (
        f"Over {len(ratios)} models, `fuse` has **{min(ratios):.1f} to {max(ratios):.1f} times the "
        f"speed of the faster of JAX and eager torch, {geometric_mean(ratios):.1f} times on "
        "average** (the geometric mean)."
    )


def zoo(results: Results, peak: float) -> str:
    """A row for each model, with the first call of hotloop and of JAX's faster form."""
    rows = []
    for (model, result), lead in zip(results.items(), leads(results).values(), strict=True):
        times, first = result.times, result.first_seconds
        form = next(name for name in times if times[name] is fastest(times, "JAX"))
        names = ("hotloop", form, "torch eager")
        rows.append(
            [
                model,
                *(number(median(times[name])) if name in times else "" for name in names),
                f"{lead:.2f}×",
                _of_peak(result, "hotloop", peak),
                f"{first['hotloop']:.1f} s, {first[form]:.1f} s",
            ]
        )
    headings = ["Model", "hotloop, µs", "JAX, µs", "torch eager, µs", "Speed ÷ best peer's"]
    headings += ["Of peak", "First call: hotloop, JAX"]
    return f"{markdown(headings, rows)}\n\n{range_of_leads(results)}"


def setting(setup: Setup, rounds: int, peak: float) -> str:
    """What the figures were measured on."""
    used = [f"{name} {version(name)}" for key, name in _LIBRARIES.items() if key in sys.modules]
    if not setup.native:
        device = _processor() if setup.device == "cpu" else torch.cuda.get_device_name()
        return f"Medians of {rounds} rounds. {device}. {', '.join(used)}."
    engine = _bridge.info()
    return (
        f"Medians of {rounds} rounds. {_processor()}, cores: {len(os.sched_getaffinity(0))}, "
        f"{32 * int(engine['vector_width'])}-bit vectors, peak {peak:.0f} GFLOP/s.\n"
        f"Python {platform.python_version()}, Julia {engine['julia']}, {', '.join(used)}."
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
