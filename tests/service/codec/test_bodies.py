"""Both formats are read exactly, and a bad body is refused with its cause."""

import codecs
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import save

from hotloop._service.codec import json_reader
from support.server import BINARY, error_of
from support.service_data import (
    GRAD,
    JSON,
    PAIRS,
    listed,
)

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize(
    ("accept", "expected"),
    [("*/*", "application/json"), (BINARY, BINARY), (f"application/json;q=0.1, {BINARY}", BINARY)],
)
def test_the_reply_follows_accept(client, accept, expected):
    reply = client.post(GRAD, json=listed(PAIRS), headers={"Accept": accept})
    assert (reply.status_code, reply.headers["Content-Type"]) == (200, expected)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"context_ids": [1, 0, 2]}, "context_ids"),
        ({"labels": [1, 0, "1"]}, "labels"),
        ({"center": [[1, 2], [3]]}, "center"),
        ({"center": [[1, 2], [3, float("nan")]]}, "center"),
        ({"center_ids": [0, 0, 10**30]}, "center_ids"),
        ({"sparse": "yes"}, "sparse"),
        ({"lables": []}, "lables"),
    ],
)
def test_an_error_names_its_field(client, change, field):
    reply = client.post(GRAD, content=json.dumps(listed(PAIRS) | change), headers=JSON)
    assert error_of(reply) == (422, "invalid", field)


def test_damaged_bodies_are_refused(client):
    random = np.random.default_rng(0)
    for kind, whole in (
        (BINARY, save(PAIRS)),
        ("application/json", json.dumps(listed(PAIRS)).encode()),
    ):
        for place in random.integers(1, len(whole), 100):
            cut = client.post(GRAD, content=whole[:place], headers={"Content-Type": kind})
            assert cut.status_code == 400
            changed = whole[:place] + random.bytes(1) + whole[place + 1 :]
            reply = client.post(GRAD, content=changed, headers={"Content-Type": kind})
            assert reply.status_code in (200, 400, 422)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(arrays(st.sampled_from(["?", "i8", "f8"]), array_shapes(min_dims=0, max_side=3)))
def test_nested_lists_are_read_as_numpy_reads_them(array):
    np.testing.assert_array_equal(json_reader.as_numbers(array.tolist()), array, strict=True)


LONG = "x" * 10**5


@pytest.mark.parametrize(
    "value",
    [
        LONG,
        [LONG] + [0] * 10**4,
        [[0] * 10**4, [LONG] * 1],
        [[0] * 9999 + [LONG]],
        [{"a": 1}],
        [None],
    ],
    ids=["alone", "first", "ragged", "nested", "object", "null"],
)
def test_only_numbers_make_an_array_in_either_format(client, value):
    in_json = client.post(GRAD, json=listed(PAIRS) | {"labels": value})
    others = {name: x for name, x in PAIRS.items() if name != "labels"}
    body = save(others, {"labels": json.dumps(value)})
    in_metadata = client.post(GRAD, content=body, headers={"Content-Type": BINARY})
    assert error_of(in_json) == error_of(in_metadata) == (422, "invalid", "labels")


@pytest.mark.parametrize(
    "text",
    [json.dumps({"labels": [{}] * 10**4}), json.dumps(dict.fromkeys(map(str, range(10**4)), 0))],
    ids=["objects", "names"],
)
def test_a_body_of_many_small_objects_is_refused_before_it_is_parsed(client, text):
    assert error_of(client.post(GRAD, content=text, headers=JSON)) == (422, "limit", "body")


def test_json_as_a_windows_editor_saves_it_reads_like_any_other(client):
    text = json.dumps(listed(PAIRS), indent="\t").replace("\n", "\r\n") + "\r\n"
    reply = client.post(GRAD, content=codecs.BOM_UTF8 + text.encode(), headers=JSON)
    assert reply.json() == client.post(GRAD, json=listed(PAIRS)).raise_for_status().json()
