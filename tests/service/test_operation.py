"""What an operator sees: start-up errors, the request log and the metrics."""

import json
import logging

import pytest

from hotloop._cli import main
from hotloop._service.api import metrics
from support.remote import OWN_CODE
from support.server import BINARY, error_of, eventually, serving
from support.service_data import PATH, WORDS, keyed
from support.service_promises import head, sent

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--model=line", "NAME=module:factory"),
        ("--model=a/b=own_models:Line", "a name must be"),
        ("--model=line=own_models:Line", "given twice"),
        ("--model=other=no_such_module:make", "No module named 'no_such_module'"),
        ("--model=other=own_models:make", "no attribute 'make'"),
        ("--model=other=missing.py:make", "missing.py"),
        ("--loss=ridge=losses.jl", "NAME=file.jl:function"),
    ],
)
def test_code_that_cannot_be_served_ends_the_command(option, words, capsys, monkeypatch):
    monkeypatch.syspath_prepend(OWN_CODE[1])  # so that the path is put back afterwards
    monkeypatch.setattr(logging.getLogger("hotloop.service"), "handlers", [])
    assert main(["serve", "--port", "0", option, *map(str, OWN_CODE[:4])]) == 1
    assert words in capsys.readouterr().err


def test_the_log_lists_requests_and_checkpoints_pass_the_limits_on_bodies(tmp_path):
    log, transfers = tmp_path / "log", tmp_path / "transfers"
    options = "--request-log", log, "--state-dir", tmp_path, "--max-transfers", 1
    with serving(*options, "--max-body-bytes", 1000, "--max-buffered-bytes", 1000) as (_, client):
        for _ in range(2):
            client.put(PATH, json=WORDS | {"vocab": 200_000}, headers=keyed("k"))
        client.patch(PATH, json={"dim": 3})
        checkpoint = client.get(f"{PATH}/checkpoint").content
        assert len(checkpoint) > 3_200_000

        def upload():
            headers = {"Content-Type": BINARY}
            return client.put(f"{PATH}/checkpoint", content=iter([checkpoint]), headers=headers)

        assert eventually(lambda: upload().is_success)
        with sent(
            client, head(client, f"PUT {PATH}/checkpoint", "Content-Length: 9") + b"\r\nhalf"
        ):
            eventually(lambda: any(transfers.iterdir()))
            assert error_of(client.get(f"{PATH}/checkpoint")) == (429, "busy", None)
        eventually(lambda: not any(transfers.iterdir()))
        assert error_of(client.put(f"{PATH}/snapshots/..a")) == (422, "invalid", "snapshot")
    first, again, refused, *_ = map(json.loads, log.read_text().splitlines())
    assert first.items() >= {"client": "127.0.0.1", "method": "PUT", "path": PATH}.items()
    assert [(x["status"], x["key"], x["replayed"]) for x in (first, again)] == [
        (201, "k", False),
        (201, "k", True),
    ]
    assert (refused["status"], refused["code"], refused["field"]) == (422, "invalid", "dim")


def test_metrics_need_no_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(metrics, "_STATM", tmp_path / "missing")
    name, value = metrics.Metrics().text({}).split()[-2:]
    assert name == "hotloop_peak_memory_bytes" and 2**24 < int(value) < 2**40
