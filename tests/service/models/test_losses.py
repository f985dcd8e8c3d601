"""Served Julia losses, with no HTTP. The expected values are worked on paper."""

import dataclasses
import json
from pathlib import Path

import pytest

import hotloop
from hotloop._service.code import Code
from hotloop._service.codec import bodies
from hotloop._service.memory import Memory, Reservation
from hotloop._service.messages import RawRequest
from hotloop._service.models.job import Job
from hotloop._service.models.losses import ServedLoss
from support.owners import LIMITS

pytestmark = pytest.mark.host_independent

FOLDER = Path(__file__).parents[2] / "support"
PICKED = {"table": [[1.0, 2.0], [3.0, 4.0]], "ids": [2, 2], "scale": 0.5}


def served(function):
    return ServedLoss(function, Code("losses.jl", function, FOLDER))


def ask(loss, body, limits=LIMITS, padding=0):
    request = RawRequest("loss_grad", json.dumps(body).encode() + b" " * padding)
    try:
        return json.loads(loss.handle(Job(request, limits, Reservation(Memory(limits)))).body)
    except Exception as error:
        return json.loads(bodies.failure(error).body)


@pytest.fixture(scope="module")
def picked():
    loss = served("picked")
    expected = {"loss": 25, "grads": {"table": [[0, 0], [6, 8]], "scale": 50}}
    assert ask(loss, PICKED) == expected
    return loss


@pytest.mark.parametrize("padding", [0, 2**17])  # A long body has a parser of its own.
def test_wrt_takes_names_or_positions_and_makes_whole_numbers_floats(picked, padding):
    for wrt in (["scale", "table"], [0, 2]):
        body = {"wrt": wrt, "table": [[1, 2], [3, 4]], "ids": [1, 1], "scale": 1}
        expected = {"loss": 10, "grads": {"table": [[4, 8], [0, 0]], "scale": 10}}
        assert ask(picked, body, padding=padding) == expected
    assert ask(picked, PICKED | {"wrt": []}, padding=padding) == {"loss": 25, "grads": {}}


@pytest.mark.parametrize(
    ("change", "code", "field"),
    [
        ({"ids": [0, 1]}, "invalid", "ids"),
        ({"ids": [1, 3]}, "invalid", "ids"),
        ({"ids": [1.5, 1], "wrt": [0, 2]}, "invalid", "ids"),
        ({"ids": []}, "invalid", "ids"),
        ({"table": [[[1.0, 2.0]] * 2] * 2}, "invalid", "table"),
        ({"scale": "much"}, "invalid", "scale"),
        ({"scale": float("nan")}, "invalid", "scale"),
        ({"other": 1}, "invalid", "other"),
        ({"wrt": ["other"]}, "invalid", "wrt"),
        ({"wrt": [3]}, "invalid", "wrt"),
        ({"scale": 1e308}, "diverged", None),
    ],
)
def test_bad_input_names_its_field(picked, change, code, field):
    error = ask(picked, PICKED | change)["error"]
    assert (error["code"], error["field"]) == (code, field), error
    assert not [x for x in (".jl", "abs2", "tests") if x in error["message"]]


def test_the_users_own_error_goes_only_to_the_log(caplog):
    error = ask(served("fussy"), {"w": [1.0]})["error"]
    assert (error["code"], error["field"]) == ("invalid", "w")
    assert "secret" not in error["message"] and "secret" in caplog.text


def test_every_program_counts_against_the_limit_even_if_its_request_fails():
    limits = dataclasses.replace(LIMITS, max_programs=2)
    picked, few = served("picked"), served("first_few")
    codes = [ask(picked, PICKED | {"ids": [9] * n}, limits)["error"]["code"] for n in (1, 2, 3)]
    assert codes == ["invalid", "invalid", "limit"]
    assert ask(picked, PICKED, limits)["loss"] == 25
    replies = [ask(few, {"w": [1.0, 2.0, 3.0], "n": n}, limits) for n in (1, 2, 3)]
    assert [x.get("loss") for x in replies] == [1, 5, None]
    assert replies[2]["error"].items() >= {"code": "limit", "field": "n"}.items()


def test_a_loss_that_does_not_load_is_refused():
    with pytest.raises(hotloop.HotloopError, match=r"'missing' could not load from losses\.jl"):
        served("missing")
