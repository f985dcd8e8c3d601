"""Long JSON is read in pieces. It gives what the standard library and NumPy do, in less memory."""

import json
import random
import tracemalloc

import numpy as np
import pytest

from hotloop._service.codec import bodies
from hotloop._service.messages import ApiError, RawRequest
from hotloop._service.settings import Limits

pytestmark = pytest.mark.host_independent

PADDING = " " * 2**16  # which makes any text long


def decode(text, operation="grad"):
    return bodies.decode(RawRequest(operation, text.encode()), Limits())


def refusal(text):
    with pytest.raises(ApiError) as caught:
        decode(text)
    return json.loads(caught.value.reply.body)["error"]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("dtype", [float, int, bool])
@pytest.mark.parametrize("shape", [(0,), (3, 0), (1, 1, 1), (20_000,), (9000, 1), (2, 3, 4000)])
def test_long_arrays_are_read_exactly(shape, dtype, indent):
    values = np.random.default_rng(0).normal(size=shape).astype(dtype).tolist()
    body = {"a": values, "text": 'x["]', "group": {"b": values}, "steps": 2}
    fields = decode(json.dumps(body, indent=indent) + PADDING)
    assert (fields["text"], fields["steps"]) == ('x["]', 2)
    for array in fields["a"], fields["group"]["b"]:
        np.testing.assert_array_equal(array, np.array(values), strict=True)


def test_a_fraction_in_the_last_piece_makes_the_whole_array_floats():
    values = [True] * 20_000 + [7] * 40_000 + [0.5]
    np.testing.assert_array_equal(decode(json.dumps({"a": values}))["a"], values, strict=True)


def test_a_new_models_options_stay_lists():
    assert decode('{"hidden": [4, 5]}' + PADDING, "create") == {"hidden": [4, 5]}


def test_an_altered_list_is_accepted_only_if_it_is_still_a_rectangular_array():
    generator, accepted = random.Random(0), 0
    for _ in range(400):
        letters = list(generator.choice(["[[1,2.5],[30,4]]", "[[[1]],[[2]]]", "[[],[]]", "[1,2]"]))
        for _ in range(generator.randint(1, 2)):
            at = generator.randrange(1, len(letters))
            letters[at : at + generator.randint(0, 1)] = generator.choice([*'[],1 "{}:', ""])
        text = '{"a": ' + "".join(letters) + ', "b": 1}' + PADDING
        try:
            expected = np.array(json.loads(text)["a"], float)
        except (TypeError, ValueError):
            assert refusal(text)["code"] in ("invalid", "malformed"), text.strip()
        else:
            np.testing.assert_array_equal(np.array(decode(text)["a"], float), expected, strict=True)
            accepted += 1
    assert accepted > 20


@pytest.mark.parametrize(
    ("last", "cause"),
    [('["x"]', "text"), ("[{}]", "an object"), ("[null]", "null"), ("[0, 0]", "rows differ")],
)
def test_a_fault_at_the_end_of_a_long_list_is_named(last, cause):
    error = refusal('{"batch": {"obs": [' + "[0]," * 20_000 + last + ']}, "seed": 1}')
    assert error["field"] == "batch/obs" and cause in error["message"]


def test_brackets_in_a_string_do_not_let_a_deep_list_in():
    error = refusal('{"a": "' + "]" * 10**5 + '", "obs": ' + "[" * 10**5 + "]" * 10**5 + "}")
    assert error["field"] == "obs" and "100,000 axes" in error["message"]


def test_a_long_body_that_is_cut_short_is_malformed():
    assert refusal('{"obs": [' + "[0]," * 20_000)["code"] == "malformed"


def test_many_short_rows_take_little_more_memory_than_their_array():
    text = '{"a": [' + "[0]," * 250_000 + "[0]]}"
    tracemalloc.start()
    try:
        array = decode(text)["a"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * array.nbytes  # As Python lists, they would take nine times as much.
