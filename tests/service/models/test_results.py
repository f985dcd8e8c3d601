"""Served models give the results of local ones."""

import re

import numpy as np
import pytest
from safetensors.numpy import load

from support import sac_data
from support.server import BINARY
from support.service_data import (
    GRAD,
    PAIRS,
    listed,
    new_agent,
    post,
)

pytestmark = pytest.mark.host_independent


def test_embedding_gradients_match_the_formula_in_both_formats(client):
    u, v = PAIRS["center"][PAIRS["center_ids"]], PAIRS["context"][PAIRS["context_ids"]]
    z, d_center = (u * v).sum(1), np.zeros((2, 2))
    slope = (1 / (1 + np.exp(-z)) - PAIRS["labels"]) / 3
    np.add.at(d_center, PAIRS["center_ids"], slope[:, None] * v)
    loss = np.mean(np.logaddexp(0, z) - PAIRS["labels"] * z)
    for reply in post(client, GRAD, PAIRS), client.post(GRAD, json=listed(PAIRS)).json():
        np.testing.assert_allclose(reply["loss"], loss, rtol=1e-12)
        np.testing.assert_allclose(reply["d_center"], d_center, rtol=1e-12)
    in_metadata, as_tensor = (PAIRS, {"sparse": "true"}), (PAIRS | {"sparse": True},)
    for sparse in post(client, GRAD, *in_metadata), post(client, GRAD, *as_tensor):
        assert sparse["d_center/ids"].tolist() == [0, 1]
        np.testing.assert_allclose(sparse["d_center/rows"], d_center, rtol=1e-12)


def test_a_served_agent_equals_a_local_one(client):
    path, local = new_agent(client, "twin"), sac_data.filled_agent()
    np.testing.assert_equal(post(client, f"{path}/update", {}, {"steps": "7"}), local.update(7))
    obs = np.ones(sac_data.OBS, np.float32)
    for _ in range(5):  # the later ones run on the event loop
        np.testing.assert_equal(post(client, f"{path}/act", {"obs": obs})["action"], local.act(obs))
    state = load(client.get(f"{path}/state", headers={"Accept": BINARY}).content)
    np.testing.assert_equal(state, local.state_dict())

    batch, noise = sac_data.transitions(6), np.random.default_rng(0).normal(size=(2, 6, 2))
    losses, grads = local.grad(batch, noise)
    expected = {f"losses/{k}": x for k, x in losses.items()}
    expected |= {f"grads/{k}": x for k, x in grads.items()}
    body = {f"batch/{k}": x for k, x in batch.items()} | {"noise": noise}
    np.testing.assert_equal(post(client, f"{path}/grad", body), expected)
    params = {f"params/{k}": x for k, x in state.items()}
    np.testing.assert_equal(post(client, "/v1/sac/grad", body | params), expected)

    other = sac_data.new_agent(seed=1).state_dict()
    post(client, f"{path}/state", other, method="PUT")
    np.testing.assert_equal(client.get(f"{path}/state").json(), other)


def test_new_batch_sizes_share_a_program(client):
    def programs_after(count):
        ids = np.zeros(count, np.int64)
        post(client, GRAD, PAIRS | {"center_ids": ids, "context_ids": ids, "labels": ids})
        return re.search(r"\nhotloop_programs (\d+)", client.get("/metrics").text)[1]

    assert len({programs_after(count) for count in range(1, 33)}) == 1
