"""Install the tools that HotLoop needs. The Julia and the Python package both run this script.

    python3 install.py enzyme FOLDER VERSION    FOLDER/enzyme_call.so and FOLDER/python
    python3 install.py conda FOLDER SPEC        a conda-forge environment
    python3 install.py julia FOLDER VERSIONS    the official Julia; needs juliapkg

It needs Python 3.8 or later and pip. Each job holds a lock and makes its result visible in one last
step, so it may be run twice at once, or killed and run again.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

# Linux x86-64, Linux aarch64 and macOS arm64.
ENZYME_HASHES = {
    "0.0.16": (
        "3af63a01c646c79a8e876490eed6506dfc612d1c9229be4c20bce81b01b19bcf",
        "efdc764938d960cba863fad5bee0a93fe7b7c7869bc5ad115445aca37d145f03",
        "43e466e2c6aabc7bf2b81fb69e187f2632edee066dd237b4e11b5945cc01feda",
    )
}
# What the libraries in those wheels were linked for. The wheels' tags promise much older systems.
ENZYME_GLIBC, ENZYME_MACOS = "2.35", "26.5"
RATTLER = "py-rattler>=0.30,<0.31"
LOAD_LIBRARY = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("enzyme_call", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
module.run_pass_pipeline
"""


class InstallError(Exception):
    """A failure that the message explains, with no need for a traceback."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def workspace(folder: Path) -> Iterator[Path]:
    """Lock `folder` against other installers, and lend an empty scratch folder beside it."""
    import fcntl

    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = folder.with_name(folder.name + ".partial")
    with open(folder.with_name(folder.name + ".lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process that is installing {folder.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def pip(scratch: Path, *arguments: str) -> None:
    """Run pip, which knows the user's mirror, proxy and certificates."""
    if importlib.util.find_spec("pip") is None:
        raise InstallError(f"{sys.executable} has no pip. Install it, then try again.")
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    command += ["--no-deps", "--only-binary=:all:", "--no-cache-dir"]
    environment = {**os.environ, "TMPDIR": str(scratch), "PIP_REQUIRE_VIRTUALENV": "0"}
    if subprocess.run(command, stdout=sys.stderr, env=environment, check=False).returncode:
        raise InstallError(
            "pip could not fetch the package. Without a network, point HOTLOOP_CACHE at a folder "
            "that `hotloop doctor` has filled."
        )


def install_conda(prefix: Path, spec: str) -> None:
    # Conda writes the prefix into the files, so they can't be renamed into place. A marker file
    # tells a whole environment from a part of one.
    with workspace(prefix) as scratch:
        if (prefix / "complete").exists():
            return
        shutil.rmtree(prefix, ignore_errors=True)
        if importlib.util.find_spec("rattler") is None:
            pip(scratch, "install", "--no-user", "--target", str(scratch / "site"), RATTLER)
            sys.path.insert(0, str(scratch / "site"))
        try:
            create_environment(prefix, spec, scratch)
        except Exception as error:
            raise InstallError(f"conda-forge could not supply {spec}: {error}") from error
        # Its assembly files lack a note, so it asks for what it never uses, and glibc 2.41 refuses.
        for library in prefix.glob("lib/libopenlibm.so*"):
            forgo_executable_stack(library)
        (prefix / "complete").touch()


def forgo_executable_stack(library: Path) -> None:
    """Clear the flag by which a 64-bit ELF library asks for an executable stack."""
    gnu_stack, executable = 0x6474E551, 1
    image = bytearray(library.read_bytes())
    start, size, count = struct.unpack_from("<32xQ14xHH", image)
    for offset in range(start, start + size * count, size):
        kind, flags = struct.unpack_from("<II", image, offset)
        if kind == gnu_stack and flags & executable:
            struct.pack_into("<II", image, offset, kind, flags & ~executable)
            library.write_bytes(image)


def create_environment(prefix: Path, spec: str, scratch: Path) -> None:
    import asyncio

    import rattler

    async def create() -> None:
        say(f"resolving {spec} on conda-forge")
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=scratch / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) // 10**6
        say(f"downloading {len(records)} packages ({megabytes} MB)")
        await rattler.install(records, prefix, cache_dir=scratch / "packages", show_progress=False)

    asyncio.run(create())


def install_julia(prefix: Path, versions: str) -> None:
    from juliapkg import install_julia as official
    from juliapkg.compat import Compat

    with workspace(prefix) as scratch:
        if (prefix / "complete").exists():
            return
        _, release = official.best_julia_version(Compat.parse(versions))
        official.install_julia(release, str(scratch / "julia"))
        (scratch / "julia" / "complete").touch()
        shutil.rmtree(prefix, ignore_errors=True)
        os.replace(scratch / "julia", prefix)


def install_enzyme(folder: Path, version: str) -> None:
    if obstacle := enzyme_obstacle():
        raise InstallError(obstacle)
    library, link = folder / "enzyme_call.so", folder / "python"
    with workspace(folder) as scratch:
        if library.is_file() and link.is_file():
            return
        folder.mkdir(exist_ok=True)
        python = python_311(folder)
        staged = library if library.is_file() else download_enzyme(scratch, version)
        check_loads(folder / python, staged)
        os.replace(staged, library)
        (scratch / "python").symlink_to(python)
        os.replace(scratch / "python", link)


def enzyme_obstacle() -> str | None:
    """Say why Enzyme's library can't be loaded on this system, if that is known beforehand."""
    system = (sys.platform, platform.machine())
    if system not in {("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")}:
        return (
            f"Enzyme has no build for {' '.join(system)}. It runs on Linux (x86-64, aarch64) and "
            "on macOS with Apple silicon. On Windows, use WSL 2."
        )
    if system[0] == "darwin":
        name, needed, found = "macOS", ENZYME_MACOS, macos_version()
        advice = "Update macOS, or use a Linux container."
        if not found:
            return None  # Loading the library will tell.
    else:
        name, needed, found = "glibc", ENZYME_GLIBC, glibc_version()
        advice = "Use a system or container such as Ubuntu 22.04 or Debian 12."
    if numbers(found) >= numbers(needed):
        return None
    has = f"{name} {found}" if found else "another C library"
    return f"Enzyme needs {name} {needed} or later, and this system has {has}. {advice}"


def numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def glibc_version() -> str:
    with contextlib.suppress(ValueError, OSError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2]
    return ""


def macos_version() -> str:
    # `platform.mac_ver` gives a false version in a Python that was built for an older macOS.
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(["sw_vers", "-productVersion"], text=True).strip()
    return ""


def python_311(folder: Path) -> Path:
    """The only Python that Enzyme's wheel loads in: this one, or a private one beside `folder`."""
    if sys.implementation.name == "cpython" and sys.version_info[:2] == (3, 11):
        return Path(sys.executable).resolve()  # Outlives the virtual environment.
    install_conda(folder.with_name("python-3.11"), "python=3.11")
    return Path("../python-3.11/bin/python3.11")


def download_enzyme(scratch: Path, version: str) -> Path:
    say(f"downloading enzyme-ad {version} (about 120 MB)")
    requirements = scratch / "requirements.txt"
    hashes = " ".join(f"--hash=sha256:{digest}" for digest in ENZYME_HASHES[version])
    requirements.write_text(f"enzyme-ad=={version} {hashes}\n")
    pip(scratch, "download", "--python-version=3.11", "-r", str(requirements), "-d", str(scratch))
    say("unpacking")
    with zipfile.ZipFile(next(scratch.glob("enzyme_ad-*.whl"))) as wheel:
        return Path(wheel.extract("enzyme_ad/jax/enzyme_call.so", scratch))


def check_loads(python: Path, library: Path) -> None:
    command = [str(python), "-I", "-S", "-c", LOAD_LIBRARY, str(library)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        needs = f"glibc {ENZYME_GLIBC} and GCC 12's libstdc++, as in Ubuntu 22.04 or Debian 12"
        needs = f"macOS {ENZYME_MACOS}" if platform.system() == "Darwin" else needs
        raise InstallError(f"Enzyme does not load on this system ({cause}). It needs {needs}.")


def main() -> None:
    job, folder, argument = sys.argv[1:]
    jobs = {"enzyme": install_enzyme, "conda": install_conda, "julia": install_julia}
    try:
        jobs[job](Path(folder).absolute(), argument)
    except (InstallError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
