"""Keeping PythonCall.jl from loading CondaPkg, without editing anyone's Julia environment.

PythonCall loads CondaPkg unless its `exe` preference is set. CondaPkg loads Pkg, and Pkg loads
Julia's OpenSSL. A process holds only one library of that name, so where Python has loaded an older
one (Debian 12, Ubuntu 22.04 and 24.04), Julia 1.12 fails with "version OPENSSL_3.3.0 not found".

Julia merges preferences from every environment on its load path, and earlier ones win. So the
preference is kept in a small environment of its own, in the cache folder, which goes last on the
load path. It holds no packages, and a preference that the user has set overrides it.
"""

import json
import os
import sys
from pathlib import Path

from .. import _toolchain

_PROJECT = """\
[extras]
PythonCall = "6099a3de-0909-46bc-b1f4-468b9a2dfc0d"

[preferences.PythonCall]
exe = {python}
"""


def python() -> str:
    """Return this Python's path, spelt one way: Julia compiles PythonCall anew for each value."""
    usual = Path(sys.executable).with_name("python")
    return str(usual) if usual.exists() and usual.samefile(sys.executable) else sys.executable


def project_file() -> Path:
    """Return the path of the environment that holds the preference. It may not exist yet."""
    return _toolchain.tools_folder() / "preferences" / _toolchain.digest(python()) / "Project.toml"


def write() -> None:
    """Create that environment."""
    quoted = json.dumps(python(), ensure_ascii=False)  # TOML escapes strings as JSON does.
    _toolchain.replace_file(project_file(), _PROJECT.format(python=quoted))


def added_to(load_path: str) -> str:
    """Return a `JULIA_LOAD_PATH` that ends in that environment. An empty one is Julia's default."""
    return f"{load_path}{os.pathsep}{project_file().parent}"
