"""Every public function of the client describes its arguments, and has an example that runs."""

import ast
import asyncio
import doctest
import inspect
import re

import pytest
import torch

import hotloop_client.torch
from hotloop_client import SAC, AsyncClient, AsyncEmbedding, AsyncSAC, Client, Embedding, Retry
from support import sac_data
from support.docstrings import undescribed_arguments
from support.remote import TOKEN

pytestmark = pytest.mark.host_independent

MIRRORS = {AsyncClient: Client, AsyncSAC: SAC, AsyncEmbedding: Embedding}
MIRRORS |= {
    hotloop_client.AsyncModel: hotloop_client.Model,
    hotloop_client.AsyncLoss: hotloop_client.Loss,
}
PUBLIC = {x.__name__: x for x in (Client, AsyncClient, Retry)}
PUBLIC |= {name: getattr(hotloop_client.torch, name) for name in hotloop_client.torch.__all__}
PUBLIC |= {
    f"{kind.__name__}.{name}": method
    for kind in (*MIRRORS, *MIRRORS.values(), Retry)
    for name, method in inspect.getmembers(kind, inspect.isfunction)
    if not name.startswith("_")
    and not (kind.__name__.endswith("Model") and method.__qualname__.startswith("_"))  # inherited
}
OWN_CODE = re.compile(r"model\.|client\.model\(|ridge")


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    blocking = PUBLIC[name].__qualname__.removeprefix("Async").replace("_Model", "SAC")
    blocking = blocking.replace("_Tables", "Embedding")
    if missing := undescribed_arguments(PUBLIC[name]):  # An async method may refer to its mirror.
        assert name.startswith("Async") and f"`{blocking}`" in PUBLIC[name].__doc__, missing


def names_for(source, client):
    """The variables that examples take for granted. The models that `source` creates are absent."""
    names = vars(hotloop_client) | vars(hotloop_client.torch) | {"client": client}
    if "create_" in source:
        return names
    if OWN_CODE.search(source):
        names |= {"model": client.model("line"), "w": torch.ones(3, requires_grad=True)}
        return names | {"xs": torch.ones(2, 4, 3), "ys": torch.ones(2, 4, 1)}
    steps = sac_data.transitions(4)
    names["batch"] = [steps["obs"][:, :3], steps["action"][:, :1], steps["reward"]]
    names["batch"] += [steps["next_obs"][:, :3], steps["terminated"]]
    names["agent"] = client.create_sac("pendulum", 3, 1, hidden=[4], batch_size=4, buffer_size=4)
    names["agent"].add(*names["batch"])
    names["words"] = client.create_embedding("words", 4, 2)
    names["weights"] = weights = names["agent"].state_dict()
    names["params"] = {key: torch.tensor(x, requires_grad=True) for key, x in weights.items()}
    return names | {"center": torch.nn.Embedding(4, 2), "context": torch.nn.Embedding(4, 2)}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, url, client, monkeypatch, request, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOTLOOP_TOKEN", TOKEN)
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(PUBLIC[name]))
    assert examples
    source = "".join(x.source for x in examples).replace("http://127.0.0.1:8000", url)
    if OWN_CODE.search(source):
        url = request.getfixturevalue("own_url")
        request.getfixturevalue("own")
    code = compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    async def run_awaiting(names):
        async with AsyncClient(url) as names["client"]:
            if "agent" in names:
                names["agent"] = await names["client"].sac("pendulum")
                names["words"] = await names["client"].embedding("words")
            if "model" in names:
                names["model"] = await names["client"].model("line")
            await eval(code, names)

    with Client(url) as own:  # One example closes its client.
        names = names_for(source, own)
        if name.startswith("Async"):
            asyncio.run(run_awaiting(names))
        else:
            exec(code, names)
