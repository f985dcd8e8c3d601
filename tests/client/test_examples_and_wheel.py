"""The examples in other languages run, and the wheel stands alone."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import hotloop
from hotloop import _toolchain
from support.processes import run
from support.remote import TOKEN

pytestmark = pytest.mark.host_independent

CLIENTS = Path(__file__).parents[2] / "clients"


# In both examples z is 0, so the loss is log 2, and center's row 0 gets -1/2 of context's [0, 2].
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_example_runs(url, client):
    printed = run("sh", CLIENTS / "examples" / "curl.sh", url, HOTLOOP_TOKEN=TOKEN, no_proxy="*")
    gradient, _, _, first, again, _, about = map(json.loads, printed.stdout.strip().splitlines())
    assert gradient["loss"] == pytest.approx(np.log(2))
    assert gradient["d_center"] == [[0, -1], [0, 0]]
    assert (first, about["updates"], client.models()) == (again, 3, [])


@pytest.mark.slow
def test_the_julia_example_runs(url, client):
    command = _toolchain.find_julia().executable, "--startup-file=no", "-O0"
    example = CLIENTS / "examples" / "client.jl"
    lines = run(*command, example, url, HOTLOOP_TOKEN=TOKEN, no_proxy="*").stdout.splitlines()
    loss, d_center, losses = (json.loads(line.partition("=")[2]) for line in lines)
    assert (loss, d_center) == (pytest.approx([np.log(2)]), [0, -1, 0, 0])
    steps = [[x] * 20 for x in ([0, 1, 2], [3, 4, 0], [1, 0, 1])]
    assert losses == hotloop.Embedding(5, 2, "adam").train(*steps).tolist()
    assert client.models() == []


def test_the_wheel_needs_only_httpx_and_numpy(url, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CLIENTS)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read("hotloop_client-0.1.0.dist-info/METADATA").decode().splitlines()
    needs = [x for x in metadata if x.startswith("Requires-Dist") and "extra" not in x]
    assert [x.split()[1][:5] for x in needs] == ["httpx", "numpy"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["hotloop", "torch", "jax", "safetensors", "juliacall"]))
import hotloop_client
assert ".whl" in hotloop_client.__file__
print(hotloop_client.Client({url!r}).embedding_grad([[0.0]], [[0.0]], [0], [0], [1])[0])
"""
    printed = run(sys.executable, "-c", code, PYTHONPATH=wheel, HOTLOOP_TOKEN=TOKEN)
    assert float(printed.stdout) == pytest.approx(np.log(2))
