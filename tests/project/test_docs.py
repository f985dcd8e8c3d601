"""The README's and the docs' examples, run in order in an empty folder, with shorter trainings."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import hotloop
from hotloop._cli import main
from hotloop_client import Client
from support.processes import python
from support.remote import TOKEN, free_port, serving
from support.sac_data import transitions

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
CORPUS = "the king and the man drink water\nthe queen and the woman drink tea\n" * 50
SHORTER = {
    "10_000": "110",
    "20_000": "110",
    "--steps 20000": "--steps 110",
    "--steps 3000": "--steps 105",
    "--steps 50000": "--steps 120",
    '"cuda"': '"cpu"',
    "--device cuda": "--device cpu",
}

pytestmark = pytest.mark.host_independent


def examples(page):
    """A page's Python blocks and `hotloop` commands. `hotloop serve` has tests of its own."""
    found = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAGES[page].read_text(), re.S):
        for long, short in SHORTER.items():
            code = code.replace(long, short)
        if language == "python":
            found.append(code)
        elif language == "sh":
            lines = (shlex.split(x, comments=True) for x in code.replace("\\\n", " ").splitlines())
            found += [x[1:] for x in lines if x[:1] == ["hotloop"] and x[1] != "serve"]
    return found


def given(page):
    """What a page's examples take from the reader."""
    Path("corpus.txt").write_text(CORPUS)
    names = {"hotloop": hotloop}
    if page == "checkpoints":
        names["model"] = hotloop.Embedding(5, 3)
    elif page == "embed":
        names |= {"lines": CORPUS.splitlines(), "ids": np.tile([*range(9900, 10_100), 100_257], 10)}
    elif page == "xla":
        names |= {"obs_dim": 5, "action_dim": 2} | {k: x[0] for k, x in transitions(1).items()}
    return names


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x) and x not in ("client", "ray")])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = given(page)
    for example in examples(page):
        if isinstance(example, list):
            assert main(example) == 0
        else:
            exec(example, names)


def test_the_readmes_examples_train():
    names = {}
    for example in examples("README"):
        exec(example, names)
    assert names["losses"][-50:].mean() < 0.5 * names["losses"][:50].mean()
    assert names["agent"].updates == 1000


def test_the_clients_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_TOKEN", TOKEN)
    first, second = examples("client")
    weights = hotloop.SAC(5, 2, hidden=(8,)).state_dict()
    names = {
        "center": torch.nn.Embedding(4, 2),
        "context": torch.nn.Embedding(4, 2),
        "center_ids": [0, 1],
        "context_ids": [2, 3],
        "labels": [1, 0],
        "params": {key: torch.tensor(x, requires_grad=True) for key, x in weights.items()},
        "batch": transitions(6),
    }
    with serving(tmp_path) as url, Client(url) as client:
        exec(first.replace("http://127.0.0.1:8000", url), names)
        exec(second, names | {"client": client})
    assert len(names["metrics"]["critic_loss"]) == 1000
    assert names["center"].weight.grad[:2].all()
    assert names["params"]["actor.mu.bias"].grad.all()


@pytest.mark.slow
def test_the_ray_example_serves(tmp_path):
    (code,), port = examples("ray"), free_port()
    code = code.replace("8000", str(port)).replace("blocking=True", "blocking=False")
    ask = f"    print(httpx.get('http://127.0.0.1:{port}/healthz', trust_env=False).status_code)"
    assert "200" in python(f"import httpx\n{code}{ask}", cwd=tmp_path).stdout.split()


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
