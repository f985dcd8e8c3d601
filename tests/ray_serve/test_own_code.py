"""The operator's own code on Ray, with checkpoints that pass between replicas and owners."""

import httpx
import numpy as np
import pytest

from hotloop_client import Client, Retry
from support.processes import HANG_SECONDS
from support.remote import OWN_CODE, TOKEN

pytestmark = [pytest.mark.host_independent, pytest.mark.slow, pytest.mark.long]


def test_a_served_model_outlives_its_owner(cluster, tmp_path):
    arguments = {"state_dir": str(tmp_path / "state"), "replicas": 1, "owners": 1, "cpus": 0}
    arguments |= {"models": {"line": "own_models:Line"}, "app_dir": str(OWN_CODE[1])}
    arguments |= {"losses": {"ridge": "losses.jl:ridge"}}
    cluster.ask("deploy", "own", arguments | {"request_log": str(tmp_path / "log")})
    url, step = f"{cluster.url}/own", (np.ones((4, 3)), np.zeros((4, 1)))
    with Client(url, token=TOKEN, retry=Retry(HANG_SECONDS, max_wait=1)) as client:
        value, (dw,) = client.loss("ridge").value_and_grad([2.0], [[3.0]])
        assert (value, dw.tolist()) == (38, [38])
        line = client.model("line")
        line.update(*step)
        line.save(tmp_path / "checkpoint")
        expected = line.update(*step)
        assert line.load_checkpoint(tmp_path / "checkpoint")["steps"] == 1
        cluster.ask("kill", "own#owner-0")
        assert line.update(*step) == expected
    paths = httpx.get(f"{url}/openapi.json", trust_env=False, timeout=HANG_SECONDS).json()["paths"]
    assert "/v1/models/line/run/update" in paths
    assert "/v1/models/line/call/update" in (tmp_path / "log").read_text()
    assert not list(tmp_path.rglob("transfers/*"))
    cluster.ask("undeploy", "own")
