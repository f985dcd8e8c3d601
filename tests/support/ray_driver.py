"""Runs the service on a local Ray, and answers one JSON line for each command on stdin."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path

import ray
from ray import serve

from hotloop.ray_serve import from_config, local_ray

psutil = importlib.import_module("psutil")  # Ray carries it.


def replica(part):
    """The one replica of Serve whose name holds `part`."""
    named = ray.util.list_named_actors(all_namespaces=True)
    (name,) = [x["name"] for x in named if part in x["name"]]
    return ray.get_actor(name, namespace="serve")


def kill(part):
    ray.kill(replica(part))


def pid(part):
    return ray.get(replica(part).__ray_call__.remote(lambda _: os.getpid()))


def undeploy(name):
    serve.delete(name)


def deploy(name, arguments):
    serve.run(from_config(arguments), name=name, route_prefix=f"/{name}")


def addresses():
    """Both ends of every network socket of this Ray."""
    found, driver = set(), psutil.Process()
    for process in [driver, *driver.children(recursive=True)]:
        try:
            sockets = process.net_connections("inet")
        except psutil.NoSuchProcess:
            continue
        found |= {end.ip for x in sockets for end in (x.laddr, x.raddr) if end}
    return sorted(found)


def programs():
    return [" ".join(x.cmdline()) for x in psutil.Process().children() if x.status() != "zombie"]


def sweep(seeds, steps):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_sweep.py"))
    return example["sweep"]("Pendulum-v1", seeds, steps)


def main(port, arguments):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    commands = os.fdopen(os.dup(0))
    # Ray's workers inherit both: they print to one, and their Julia makes the other non-blocking.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with local_ray(num_cpus=2, object_store_memory=2**27, _temp_dir=os.environ["RAY_TMPDIR"]):
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
        serve.run(from_config(json.loads(arguments)))
        print("null", file=answers)
        for line in commands:
            command, *rest = json.loads(line)
            print(json.dumps(globals()[command](*rest)), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
