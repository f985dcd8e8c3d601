"""Building the Serve application from its two kinds of deployment."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray import serve

from hotloop._checkpoint import as_path
from hotloop._errors import InputError, InputTypeError
from hotloop._service.code import Code, named_code
from hotloop._service.settings import Limits, Settings
from hotloop._settings import flag, real, whole
from hotloop.ray_serve._owners import OwnerDeployment, check_folder
from hotloop.ray_serve._replica import ReplicaDeployment

_MOST_PROCESSES = 1024
_SERVING: dict[str, Any] = {
    "max_ongoing_requests": 4096,  # The service has its own queues, which answer 429.
    "health_check_period_s": 1,
    "graceful_shutdown_wait_loop_s": 0.2,
    "graceful_shutdown_timeout_s": 600,
    "logging_config": {"enable_access_log": False},
}


def application(
    state_dir: str | os.PathLike[str],
    *,
    replicas: int = 2,
    owners: int = 2,
    cpus: float = 1,
    token: str | None = None,
    allow_unauthenticated: bool = False,
    allowed_hosts: Sequence[str] = (),
    limits: Limits | None = None,
    models: Mapping[str, str] | None = None,
    losses: Mapping[str, str] | None = None,
    app_dir: str | os.PathLike[str] = ".",
    request_log: str | os.PathLike[str] | None = None,
) -> serve.Application:
    """Return the service as an application for `ray.serve.run`.

    Args:
        state_dir: The folder where models are stored. Every node must see it at this path.
        replicas: The number of processes that check requests and answer the stateless routes.
        owners: The number of processes that hold models. It is fixed for the life of `state_dir`.
        cpus: The CPUs that Ray reserves for each process.
        token: The secret that clients must send. By default it is this process's `HOTLOOP_TOKEN`.
        allow_unauthenticated: Whether to answer other machines although there is no token.
        allowed_hosts: Names that clients may use for this server when there is no token.
        limits: What clients may use. By default these are the limits of `hotloop serve`.
        models: Your own models, such as `{"agent": "module:factory"}`.
        losses: Your Julia losses, such as `{"ridge": "file.jl:function"}`.
        app_dir: The folder where those modules and files are looked for, on every node.
        request_log: A file to which replicas append a line for each request, or "-" for their logs.

    Example:
        >>> with local_ray():
        ...     serve.run(application("state", replicas=2, owners=2, cpus=0.5), blocking=True)
    """
    if not isinstance(state_dir, str | os.PathLike) or not os.fspath(state_dir):
        raise InputTypeError(
            f"state_dir is {state_dir!r}, but owners need a folder to restart from."
        )
    if isinstance(allowed_hosts, str) or not all(isinstance(x, str) for x in allowed_hosts):
        raise InputTypeError(f"allowed_hosts is {allowed_hosts!r}, but it must be a list of names.")
    token = os.environ.get("HOTLOOP_TOKEN", "") if token is None else token
    if not isinstance(token, str):
        raise InputTypeError(f"token is a {type(token).__name__}, but it must be text.")
    limits = Limits() if limits is None else limits
    if not isinstance(limits, Limits):
        raise InputTypeError(f"limits is {limits!r}, but it must be a hotloop.ray_serve.Limits.")
    for name, value in dataclasses.asdict(limits).items():
        whole(name, value, 1, 2**62)
    replicas = whole("replicas", replicas, 1, _MOST_PROCESSES)
    owners = whole("owners", owners, 1, min(_MOST_PROCESSES, limits.max_models))
    anywhere = flag("allow_unauthenticated", allow_unauthenticated)
    folder = Path(state_dir).absolute()
    check_folder(folder, owners)
    own_models, own_losses = _code("model", models, app_dir), _code("loss", losses, app_dir)
    log = request_log if request_log in (None, "-") else as_path(request_log).absolute()

    reserved = {"num_cpus": real("cpus", cpus, 0, 4096)}
    options: dict[str, Any] = {**_SERVING, "ray_actor_options": reserved}
    owner: Any = serve.deployment(max_queued_requests=limits.max_queue, **options)(OwnerDeployment)
    replica: Any = serve.deployment(name="replica", num_replicas=replicas, **options)(
        ReplicaDeployment
    )
    bound = [
        owner.options(name=f"owner-{i}").bind(folder, limits, own_models, i, owners)
        for i in range(owners)
    ]
    settings = Settings(
        folder,  # A replica uses it only for the checkpoints that it hands to owners.
        token.strip() or None,
        tuple(allowed_hosts),
        limits,
        models=own_models,
        losses=own_losses,
        request_log=None if log is None else str(log),
    )
    built: serve.Application = replica.bind(settings, anywhere, *bound)
    return built


def _code(what: str, given: object, app_dir: object) -> dict[str, Code]:
    if given is not None and not isinstance(given, Mapping):
        plural = "models" if what == "model" else "losses"
        raise InputTypeError(f"{plural} is {given!r}, but it must be a dict by name.")
    return named_code(what, (given or {}).items(), as_path(app_dir))


def from_config(arguments: Mapping[str, Any]) -> serve.Application:
    """Return the `application` that a Serve config file describes.

    Name this function there as `import_path: hotloop.ray_serve:from_config`.

    Args:
        arguments: The file's `args`. They are those of `application`, with `limits` as a mapping.

    Example:
        >>> serve.run(from_config({"state_dir": "state", "limits": {"max_steps": 1000}}))
    """
    try:
        given = {**arguments, "limits": Limits(**arguments.get("limits", {}))}
        inspect.signature(application).bind(**given)
    except TypeError as error:
        raise InputError(f"args doesn't fit hotloop.ray_serve.application: {error}.") from error
    return application(**given)
