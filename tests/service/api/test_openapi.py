"""The service does what its OpenAPI document says."""

import re
import sys

import httpx
import pytest

from support.processes import finish, started
from support.service_data import (
    WORDS,
)

pytestmark = pytest.mark.host_independent


def test_every_documented_example_works(client):
    paths, sent = client.get("/openapi.json").json()["paths"], 0
    for path, methods in paths.items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            for name, example in content.get("application/json", {}).get("examples", {}).items():
                reply = client.request(method, path.format(name=name), json=example["value"])
                assert reply.is_success, (path, reply.text)
                sent += 1
    assert sent == 14


def test_the_docs_page_uses_only_this_server(client):
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert links and all(x.startswith("/") and client.get(x).is_success for x in links)


def test_schemathesis_finds_no_server_error(client, tmp_path):
    client.put("/v1/models/words", json=WORDS).raise_for_status()
    url = httpx.URL(client.base_url).join("/openapi.json")
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = "--checks", checks, "--phases", "examples,fuzzing", "--max-examples", 5, "--seed", 0
    command = sys.executable, "-m", "schemathesis.cli", "run", url, *options
    with started(*command, "--suppress-health-check", "all", cwd=tmp_path) as process:
        finish(process)
    for name in client.get("/v1/models").json()["models"]:  # Other tests need the room.
        client.delete(f"/v1/models/{name}").raise_for_status()
