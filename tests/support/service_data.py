"""Requests that the tests of the service share."""

import numpy as np
from safetensors.numpy import load, save

from support import sac_data
from support.server import BINARY

GRAD, PATH = "/v1/embedding/grad", "/v1/models/a"
JSON = {"Content-Type": "application/json"}
AGENT = {"kind": "sac", "obs_dim": sac_data.OBS, "action_dim": sac_data.ACT, "hidden": [16, 9]}
AGENT |= {"batch_size": sac_data.BATCH, "buffer_size": sac_data.CAPACITY}
WORDS = {"kind": "embedding", "vocab": 2, "dim": 2}
ONE_STEP = {"center_ids": [[0]], "context_ids": [[1]], "labels": [[1]]}
PAIRS = {
    "center": np.array([[1.0, 2.0], [0.5, -1.0]]),
    "context": np.array([[0.0, 1.0], [2.0, 0.25]]),
    "center_ids": np.array([0, 0, 1]),
    "context_ids": np.array([1, 0, 1]),
    "labels": np.array([1.0, 0.0, 1.0]),
}


def listed(arrays):
    return {name: np.asarray(x).tolist() for name, x in arrays.items()}


def rows(count):
    return listed(sac_data.transitions(count))


def keyed(key):
    return {"Idempotency-Key": key}


def post(client, path, arrays, metadata=None, method="POST"):
    body = save({name: np.array(x) for name, x in arrays.items()}, metadata)
    reply = client.request(method, path, content=body, headers={"Content-Type": BINARY})
    assert reply.is_success, reply.text
    return load(reply.content) if reply.content else None


def new_agent(client, name):
    """Create the twin of `sac_data.filled_agent()`, and return its path."""
    path = f"/v1/models/{name}"
    assert client.put(path, json=AGENT).status_code == 201
    assert post(client, f"{path}/transitions", sac_data.transitions(50)) == {"stored": 50}
    return path
