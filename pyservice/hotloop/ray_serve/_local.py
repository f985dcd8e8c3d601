"""Running Ray on loopback alone, which needs some of its internals."""

from __future__ import annotations

import contextlib
import importlib
import ipaddress
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants

from hotloop._errors import SetupError
from hotloop._lock import to_completion

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux. Otherwise Ray swaps a loopback address for the one that
    # routes to a public DNS server, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # HAProxy listens on every interface.
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "hotloop.ray_serve.guard_proxy",
    # Julia's collector uses segmentation faults, which Ray's handler would take for a crash.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Start a Ray that listens on loopback and contacts no other address, and stop it afterwards.

    Args:
        **options: Further arguments for `ray.init`, such as `num_cpus`.

    Example:
        >>> with local_ray(num_cpus=4):
        ...     serve.run(application("state"), blocking=True)
    """
    if ray.is_initialized():
        raise SetupError("Ray is already running in this process. Call ray.shutdown() first.")
    # A count of zero skips detection, which for a TPU asks Google's metadata server.
    resources = {**options.pop("resources", {}), "TPU": 0}
    # Ray's API server asks three clouds' metadata addresses which cloud this is, even with the
    # dashboard and usage statistics off. No setting stops that, and Serve doesn't need it.
    no_api_server = mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None)
    with (
        mock.patch.dict(os.environ, _VARIABLES),
        # This process read two of them when it imported Ray.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        try:
            with no_api_server:
                ray.init("local", include_dashboard=False, resources=resources, **options)
            yield
        finally:
            to_completion(ray.shutdown)


def keep_replica_on_loopback() -> None:
    """On a loopback node, bind this replica's internal gRPC port there too.

    Serve opens that port on every interface once the replica's constructor returns.
    """
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(host).is_loopback:
        return
    replica: Any = importlib.import_module("ray.serve._private.replica")
    add_port = replica.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
