"""The README and the docs: their examples run, and their links lead somewhere.

A page's examples run in order in an empty folder, with shorter trainings. A `text` block straight
after a Python block is what that block must print or raise. In it, `...` matches anything.
"""

import contextlib
import doctest
import io
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import hotloop
from hotloop._cli import main
from hotloop_client import Client
from support.processes import python
from support.remote import TOKEN, free_port, serving
from support.sac_data import transitions

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/"): page
    for page in sorted((ROOT / "docs").rglob("*.md"))
    if page.name != "README.md"
} | {"README": ROOT / "README.md", "index": ROOT / "docs" / "README.md"}
ALL_MARKDOWN = sorted({*PAGES.values(), *ROOT.glob("*.md"), ROOT / "clients" / "README.md"})
TESTED_APART = ("README", "tutorial", "guides/client", "guides/ray", "guides/serve")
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


class Example(NamedTuple):
    code: str | list[str]  # Python, or the arguments of a `hotloop` command
    output: str = ""


def examples(page):
    """A page's Python blocks and `hotloop` commands. `hotloop serve` has tests of its own."""
    found = []
    blocks = r"```(\w+)\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    for language, code, output in re.findall(blocks, PAGES[page].read_text(), re.S):
        for long, short in SHORTER.items():
            code = code.replace(long, short)
        if language == "python":
            found.append(Example(code, output))
        elif language == "sh":
            lines = (shlex.split(x, comments=True) for x in code.replace("\\\n", " ").splitlines())
            found += [Example(x[1:]) for x in lines if x[:1] == ["hotloop"] and x[1] != "serve"]
    return found


def given(page):
    """What a page's examples take from the reader."""
    Path("corpus.txt").write_text(CORPUS)
    names = {"hotloop": hotloop, "__name__": "__main__"}
    if page == "reference/checkpoints":
        names["model"] = hotloop.Embedding(5, 3)
    elif page == "guides/word-vectors":
        names |= {"lines": CORPUS.splitlines(), "ids": np.tile([*range(9900, 10_100), 100_257], 10)}
    elif page == "guides/xla":
        names |= {"obs_dim": 5, "action_dim": 2} | {k: x[0] for k, x in transitions(1).items()}
    return names


def run_python(example, names, file):
    """Run a block from a real `file`, since `fuse` quotes the source in its errors."""
    file.write_text(example.code)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(example.code, file, "exec"), names)
        except hotloop.HotloopError as error:
            if not example.output.startswith(f"{type(error).__name__}: "):
                raise
            print(f"{type(error).__name__}: {error}")
    if example.output:
        want, got = (
            re.sub(r"[^\s(]+\.py:\d+", "FILE", x) for x in (example.output, printed.getvalue())
        )
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(want, got, flags), got


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """A function that runs a page's examples, and returns the variables that they leave."""
    monkeypatch.chdir(tmp_path)

    def run(page):
        names = given(page)
        for index, example in enumerate(examples(page)):
            if isinstance(example.code, list):
                assert main(example.code) == 0
            else:
                run_python(example, names, tmp_path / f"block_{index}.py")
        return names

    return run


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x) and x not in TESTED_APART])
def test_examples_run(page, run_page):
    run_page(page)


def test_the_readmes_examples_train(run_page):
    names = run_page("README")
    assert names["losses"][-50:].mean() < 0.5 * names["losses"][:50].mean()
    assert names["agent"].updates == 1000


def test_the_tutorial_trains(run_page):
    names = run_page("tutorial")
    assert len(names["history"]) == 14 * 128  # two eager epochs, two of single calls, ten runs
    assert names["losses"].mean() < 0.05 * names["targets"].var()


def test_the_clients_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_TOKEN", TOKEN)
    first, second = (example.code for example in examples("guides/client"))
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
@pytest.mark.long
def test_the_serving_guides_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_TOKEN", TOKEN)
    text, blocks = PAGES["guides/serve"].read_text(), [x.code for x in examples("guides/serve")]
    (tmp_path / "line.py").write_text(blocks[0])
    (tmp_path / "ridge.jl").write_text(re.search(r"```julia\n(.*?)```", text, re.S)[1])
    options = re.findall(r"^hotloop serve (--\w+) (\S+)", text, re.M)
    names = {"torch": torch}
    with serving(tmp_path / "state", 0, ["--app-dir", tmp_path, *sum(options, ())]) as url:
        for block in blocks[1:]:
            exec(block.replace("http://127.0.0.1:8000", url), names)
    assert names["prediction"].item() == pytest.approx(6, abs=0.1)
    assert names["w"].grad.tolist() == pytest.approx([-3.8, -8])


@pytest.mark.slow
@pytest.mark.long
def test_the_ray_example_serves(tmp_path):
    (example,), port = examples("guides/ray"), free_port()
    code = example.code.replace("8000", str(port)).replace("blocking=True", "blocking=False")
    ask = f"    print(httpx.get('http://127.0.0.1:{port}/healthz', trust_env=False).status_code)"
    assert "200" in python(f"import httpx\n{code}{ask}", cwd=tmp_path).stdout.split()


def prose(page):
    """A page without its code blocks, in which `#` starts a comment and `](` is no link."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links(page):
    """The file and the anchor, which may be empty, of each of a page's local links."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", ALL_MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    broken = [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(PAGES["index"])}
    assert {name for name, page in PAGES.items() if page not in listed} == {"README", "index"}


def test_pages_that_the_source_names_exist():
    folders = ("benchmarks", "clients", "docker", "examples", "julia", "pyservice")
    files = [x for folder in folders for x in (ROOT / folder).rglob("*") if x.is_file()]
    texts = [
        x.read_text() for x in files if x.suffix in (".py", ".jl", ".md") or x.name == "Dockerfile"
    ]
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", "\n".join(texts)))
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()
