"""Which machine this is, and whether hotloop can run on it."""

import contextlib
import os
import platform
import sys

from .._errors import SetupError

_SUPPORTED = ("linux-x86_64", "linux-aarch64", "darwin-x86_64", "darwin-aarch64")


def platform_name() -> str:
    """Return the system and architecture, as Julia spells them."""
    machine = platform.machine().lower()
    return f"{sys.platform}-{'aarch64' if machine == 'arm64' else machine}"


def check_platform() -> None:
    """Refuse a machine that hotloop can't run Julia on, before anything is downloaded."""
    if (name := platform_name()) not in _SUPPORTED:
        raise SetupError(
            f"hotloop does not run on {name}. It runs on Linux and macOS, on x86-64 and aarch64. "
            "On Windows, use WSL 2."
        )


def processor() -> str:
    """Return a cache key that differs between processors that can't share compiled code."""
    targets = os.environ.get("JULIA_CPU_TARGET", "")
    return targets + (_this_processor() if not targets or "native" in targets else "")


def _this_processor() -> str:
    lines = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as cpuinfo:
        for line in cpuinfo:
            if line.isspace():
                break
            if line.startswith(("model name", "flags", "CPU part", "Features")):
                lines.append(line)
    return "".join(lines)
