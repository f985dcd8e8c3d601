"""Served methods give eager torch's results, and a request that fails changes nothing."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import hotloop
from hotloop._service.own.model import OwnModel
from support import own_models, owners
from support.own_models import Line, Sampler
from support.owners import LIMITS, ask, fault, whole_state

pytestmark = pytest.mark.host_independent

_random = np.random.default_rng(0)
XS, YS = _random.normal(size=(6, 4, 3)).tolist(), _random.normal(size=(6, 4, 1)).tolist()
STEP = {"x": XS[0], "y": YS[0]}
LOOK_UP = {"shift": XS[0][:2], "ids": [0, 1], "other_ids": [4, 2]}


def eager(model, method, *args):
    return getattr(type(model), method).__wrapped__(model, *map(torch.tensor, args))


def test_calls_and_runs_take_eager_torchs_steps(start):
    owner, twin = start(Line()), Line()
    losses = [ask(owner, "call update", STEP)["result"]]
    losses += ask(owner, "run update", {"x": XS[1:], "y": YS[1:]})["result"]
    expected = [eager(twin, "update", x, y).item() for x, y in zip(XS, YS, strict=True)]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    state = ask(owner, "get_state")
    assert list(state) == list(twin.state_dict())
    for name, tensor in twin.state_dict().items():
        np.testing.assert_allclose(state[name], tensor, rtol=1e-4)
    about = ask(owner, "describe")
    assert (about["steps"], about["not_durable"]) == (6, ["log"])
    assert about["settings"]["lr"] == pytest.approx(0.1 / 7)
    assert list(about["methods"]) == ["count", "look_up", "predict", "update"]


def test_plain_values_reach_the_method_and_any_result_comes_back(start):
    owner, line = start(Line()), eager(Line(), "predict", XS[0]).numpy()
    # JSON may write floats with no point.
    assert ask(owner, "call predict", {"x": [[0, 0, 0]]}) == {
        "result": [Line().layer.bias.tolist()]
    }
    pair = ask(owner, "call predict", {"x": XS[0], "power": 2, "form": "pair"})["result"]
    np.testing.assert_allclose(pair, [2 * line, -2 * line], rtol=1e-5)
    each = ask(owner, "run predict", {"x": [XS[0]] * 2, "power": [1, 3]})["result"]
    np.testing.assert_allclose(each, [line, 3 * line], rtol=1e-5)
    assert ask(owner, "describe")["steps"] == 0
    whole = LOOK_UP | {"shift": [[1, 0, 0], [0, 1, 0]]}
    assert ask(owner, "call look_up", whole)["taken"] == 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Owners whose methods have worked once."""
    made = {"line": Line(), "sampler": Sampler()}
    folder = tmp_path_factory.mktemp("own")
    found = {
        n: owners.stored_owner(folder / n, own=OwnModel(n, x, LIMITS)) for n, x in made.items()
    }
    for _ in range(2):
        assert "result" in ask(found["line"], "call update", STEP)
        assert "loss" in ask(found["line"], "call look_up", LOOK_UP)
    yield {name: (found[name], made[name]) for name in made}
    for owner in found.values():
        owner.close()


def steps_with(**last):
    return {name: [x, x, last.get(name, x)] for name, x in LOOK_UP.items()}


ROWS = {"rows": XS[0][:2], "times": [1, 2]}


@pytest.mark.parametrize(
    ("model", "route", "body", "field", "words"),
    [
        ("line", "call update", {"x": XS[0]}, "y", "missing"),
        ("line", "call update", STEP | {"z": 1}, "z", "x, y"),
        ("line", "call update", STEP | {"x": [[1.0, 2.0]] * 4}, "x", "float32[4, 2]"),
        ("line", "call update", STEP | {"y": YS[0][:3]}, "y", "size"),
        ("line", "call update", STEP | {"y": [[1e300]] * 4}, "y", "finite"),
        ("line", "call update", STEP | {"x": []}, "x", "empty"),
        ("line", "call update", STEP | {"x": "text"}, "x", ""),
        ("line", "call look_up", LOOK_UP | {"ids": [0, 5]}, "ids", "out of range"),
        ("line", "call look_up", LOOK_UP | {"other_ids": [0, -1]}, "other_ids", "out of range"),
        ("line", "call look_up", LOOK_UP | {"ids": [0.5, 1]}, "ids", "type"),
        ("line", "run look_up", steps_with(other_ids=[9, 0]), "other_ids", "at step 2"),
        ("line", "run update", {"x": XS, "y": YS[1:]}, "y", "5 steps"),
        ("line", "run update", {"x": XS, "y": YS, "steps": 2}, "x", "6 steps"),
        ("line", "call predict", {"x": XS[0], "form": "three"}, "form", "pair"),
        ("line", "call predict", {"x": XS[0], "power": True}, "power", "number"),
        ("line", "call count", {"size": 1.5}, "size", "integer"),
        ("line", "call count", {"size": 13}, "size", "ValueError"),
        ("sampler", "call add", ROWS | {"rows": [[1, 2]] * 2}, "rows", "[batch, 3]"),
        ("sampler", "call add", ROWS | {"times": [1]}, "times", "[batch=2]"),
        ("sampler", "call add", ROWS | {"times": [1, 4]}, "times", "times[1] is 4"),
        ("sampler", "call add", ROWS | {"times": [1, 0.5]}, "times", "int64"),
        ("sampler", "call remember", {"batch": [1]}, "batch", "object"),
        ("sampler", "run train", {}, "steps", "missing"),
        ("sampler", "run train", {"steps": 0}, "steps", "from 1"),
    ],
)
def test_bad_input_names_its_field_and_changes_nothing(trained, model, route, body, field, words):
    owner, made = trained[model]
    before = whole_state(made)
    error = ask(owner, route, body)["error"]
    assert (error["code"], error["field"]) == ("invalid", field), error
    assert words in error["message"]
    assert not [x for x in ("secret", ".py", "self.words", "F.", "tests") if x in error["message"]]
    np.testing.assert_equal(whole_state(made), before)


def test_a_first_call_is_blamed_by_where_it_fails_and_the_log_has_the_source(start, caplog):
    owner = start(Line())
    for _ in range(2):
        body = LOOK_UP | {"other_ids": [1, 7], "ids": [4, 4]}
        assert fault(owner, "call look_up", body) == (422, "invalid", "other_ids")
    assert fault(owner, "call update", STEP | {"x": [[0.5]] * 4}) == (422, "invalid", "x")
    assert caplog.text.count("self.words(other_ids)") == 1
    assert own_models.__file__ in caplog.text


def test_only_fused_methods_are_served(trained):
    owner, _ = trained["line"]
    for name in ("unserved", "_learn", "state_dict"):
        assert fault(owner, f"call {name}") == (404, "not_found", "method")
    assert fault(owner, "update") == fault(owner, "delete") == (409, "wrong_kind", "name")


def test_a_step_that_diverges_is_undone(trained):
    owner, made = trained["line"]
    before = whole_state(made)
    body = {"x": XS[:3], "y": [YS[0], YS[1], [[1e30]] * 4]}
    assert fault(owner, "run update", body) == (422, "diverged", None)
    np.testing.assert_equal(whole_state(made), before)
    assert np.isfinite(ask(owner, "call update", STEP)["result"])


def test_a_client_cannot_compile_without_bound(start, monkeypatch):
    monkeypatch.setattr(owners, "LIMITS", dataclasses.replace(LIMITS, max_programs=2))
    owner = start(model := Line())
    for size in (2, 3):
        assert len(ask(owner, "call predict", {"x": XS[0][:size]})["result"]) == size
        assert ask(owner, "call count", {"size": size}) == {"result": size}
    assert fault(owner, "call predict", {"x": XS[0]}) == (422, "limit", "x")
    assert fault(owner, "call count", {"size": 4}) == (422, "limit", "size")
    assert model.predict.compilations == model.count.compilations == 2
    assert ask(owner, "call count", {"size": 2}) == {"result": 2}
    assert fault(owner, "run count", {"size": 2, "steps": 10**6}) == (422, "limit", "steps")


def test_a_key_belongs_to_one_method(start):
    owner = start(Sampler())
    assert owners.handle(owner, "call add", ROWS, key="k").status == 204
    assert owners.handle(owner, "call add", ROWS, key="k").replayed
    reply = owners.handle(owner, "call remember", ROWS, key="k")
    assert json.loads(reply.body)["error"]["code"] == "key_reused"


@pytest.mark.parametrize(
    ("made", "words"), [(torch.nn.Linear(1, 1), "no public method"), (None, "no shape yet")]
)
def test_an_object_that_cannot_be_served_is_refused(made, words):
    if made is None:
        (made := Line()).layer = torch.nn.LazyLinear(1)
    with pytest.raises(hotloop.HotloopError, match=words):
        OwnModel("own", made, LIMITS)


class Tally:
    def __init__(self):
        self.log, self.counts = [0.0], {"calls": 0}

    @hotloop.fuse
    def last_digit(self, x):
        return x % 10

    @hotloop.fuse
    def note(self, x):
        self.log.append(x.sum().item())
        self.counts["notes"] = 1


def test_earlier_floats_dont_round_a_later_requests_integers(start):
    owner = start(Tally())
    assert ask(owner, "call last_digit", {"x": [1.5]}) == {"result": [1.5]}
    assert ask(owner, "call last_digit", {"x": [123456789]}) == {"result": [9]}


def test_lists_and_dicts_that_grow_are_named_as_not_durable(start):
    owner = start(Tally())
    assert ask(owner, "describe")["not_durable"] == []
    ask(owner, "call note", {"x": [1.5]})
    assert ask(owner, "describe")["not_durable"] == ["log", "counts"]
