"""Which machine this is, and whether hotloop can run on it."""

import contextlib
import os
import platform
import sys

from .._errors import SetupError

_SUPPORTED = ("linux-x86_64", "linux-aarch64", "darwin-aarch64")
_GLIBC = (2, 35)  # What Enzyme's x86-64 library links against, whatever its wheel's tag says.


def platform_name() -> str:
    """Return the system and architecture, as Julia spells them."""
    machine = platform.machine().lower()
    return f"{sys.platform}-{'aarch64' if machine == 'arm64' else machine}"


def check_platform() -> None:
    """Refuse a machine that Enzyme has no build for, before anything is downloaded."""
    name = platform_name()
    if name not in _SUPPORTED:
        raise SetupError(
            f"hotloop does not run on {name}, because Enzyme has no build for it. It runs on Linux "
            "(x86-64, aarch64) and on macOS with Apple silicon. On Windows, use WSL 2."
        )
    if name == "linux-x86_64" and (found := _glibc()) < _GLIBC:
        has = f"glibc {found[0]}.{found[1]}" if found else "another C library"
        raise SetupError(
            f"Enzyme needs glibc {_GLIBC[0]}.{_GLIBC[1]} or later, and this system has {has}. Use "
            "a system or container such as Ubuntu 22.04 or Debian 12."
        )


def _glibc() -> tuple[int, ...]:
    with contextlib.suppress(ValueError, OSError):
        if version := os.confstr("CS_GNU_LIBC_VERSION"):
            return tuple(int(part) for part in version.split()[1].split(".")[:2])
    return ()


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
