"""What the Dockerfile and the compose file promise. `docker/check.py` tests a built image."""

import argparse
import http.server
import json
import re
import sys
import threading
from pathlib import Path

import pytest
import yaml

from hotloop._cli import _serve
from hotloop._toml import tomllib
from support.processes import run

pytestmark = pytest.mark.host_independent

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", "")
SERVICES = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]


def instructions(target):
    """Those that make a stage, with its parents' first."""
    text = DOCKERFILE.replace("-${REACTANT_DEVICE}", "-cuda")
    stage = re.search(rf"^FROM (\S+) AS {target}$(.*?)(?=^FROM|\Z)", text, re.M | re.S)
    own = re.findall(r"^([A-Z]+) (.*)", stage[2], re.M)
    return own if stage[1].startswith("$") else instructions(stage[1]) + own


@pytest.mark.parametrize("name", ["cpu", "cuda", "reactant"])
def test_a_service_runs_unprivileged_and_keeps_its_state_where_the_volume_is(name):
    service = SERVICES[name]
    last = dict(instructions(service["build"]["target"]))
    parser = argparse.ArgumentParser()
    _serve.configure(parser)
    command, *arguments = json.loads(last["CMD"])
    options = parser.parse_args(arguments)
    assert command == "serve"
    assert not options.allow_unauthenticated
    assert service["environment"]["HOTLOOP_TOKEN"].startswith("${HOTLOOP_TOKEN:?")
    assert service["volumes"] == [f"state:{options.state_dir}"]
    assert service["ports"][0].endswith(f":{options.port}")
    assert f", {options.port})" in last["HEALTHCHECK"]
    assert service["read_only"]
    assert int(last["USER"].partition(":")[0]) != 0
    assert ("gpu" in str(service.get("deploy"))) == (name != "cpu")


@pytest.mark.parametrize("name", ["cpu", "cuda", "reactant"])
def test_a_service_looks_for_code_where_it_is_mounted(name):
    added = yaml.safe_load((ROOT / "docker" / "own-code.yaml").read_text())["services"][name]
    made = instructions(SERVICES[name]["build"]["target"])
    last = dict(made)
    assert added["volumes"][0].endswith(f":{last['WORKDIR']}:ro")
    assert added["command"].partition(" ${")[0].split() == json.loads(last["CMD"])
    assert any(word == "ARG" and text.startswith("TORCH=torch") for word, text in made)


def test_the_images_install_extras_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(re.findall(r"\.whl\)\[(\w+)\]", DOCKERFILE))
    assert extras == {"serve", "cuda"}
    assert extras <= set(project["optional-dependencies"])


@pytest.mark.parametrize(("status", "exit_status"), [(200, 0), (503, 1)])
def test_the_health_check_follows_readyz(status, exit_status):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/readyz" else 404)
            self.end_headers()

    _, *check = json.loads(dict(instructions("cpu"))["HEALTHCHECK"].partition(" CMD ")[2])
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        check[-1] = check[-1].replace("8000", str(server.server_port))
        run(sys.executable, *check, status=exit_status)
