"""The bodies of requests and replies. Shapes and values are left to the models' own checks."""

import inspect
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, RootModel, WithJsonSchema
from pydantic import create_model as _create_model

from hotloop import SAC, Embedding
from hotloop._arrays import Array, as_array
from hotloop._errors import HotloopError


def _tensor(value: object) -> Array:
    if isinstance(value, str):  # NumPy would copy it at four bytes a character.
        raise ValueError("it must hold numbers, but it is text")
    try:
        return as_array("it", value)
    except HotloopError as error:
        raise ValueError(str(error)) from error


def _nested(depth: int) -> dict[str, Any]:
    inner = [{"type": "array", "items": _nested(depth - 1)}] if depth else []
    return {"anyOf": [*inner, {"type": "number"}, {"type": "boolean"}]}


Tensor = Annotated[Array, PlainValidator(_tensor), WithJsonSchema(_nested(4))]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Pairs(Strict):
    center_ids: Tensor = Field(description="Rows of center, from 0.")
    context_ids: Tensor = Field(description="Rows of context, from 0.")
    labels: Tensor = Field(description="In [0, 1].")


class PairsGrad(Pairs):
    sparse: bool = False


class EmbeddingGrad(PairsGrad):
    center: Tensor = Field(description="[rows, dim]")
    context: Tensor = Field(description="[rows, dim]")


class Batch(Strict):
    obs: Tensor = Field(description="[batch, obs_dim]")
    action: Tensor = Field(description="[batch, action_dim], in [-1, 1]")
    reward: Tensor = Field(description="[batch]")
    next_obs: Tensor = Field(description="[batch, obs_dim]")
    terminated: Tensor = Field(description="[batch]")


class Transitions(Batch):
    truncated: Tensor | None = None
    env_ids: Tensor | None = None


class BatchGrad(Strict):
    batch: Batch
    noise: Tensor | None = Field(None, description="[2, batch, action_dim], standard normal")
    seed: int | None = Field(None, ge=0, description="Draws the noise, if that is left out.")


class LossOptions(Strict):
    activation: str = "relu"
    gamma: float = 0.99
    target_entropy: float | None = None
    target_critics: int | None = None
    actor_q: str | None = None
    dropout: float = 0.0
    dtype: Literal["float32", "float64"] = "float32"


class SacGrad(BatchGrad):
    params: dict[str, Tensor] = Field(description="A state_dict.")
    options: LossOptions = LossOptions()


class Update(Strict):
    steps: int = Field(1, ge=0)
    indices: Tensor | None = Field(None, description="[steps, batch_size]")
    noise: Tensor | None = Field(None, description="[steps, 2, batch_size, action_dim]")


class Act(Strict):
    obs: Tensor = Field(description="[obs_dim] or [batch, obs_dim]")
    deterministic: bool = False


class RowIds(Strict):
    ids: Tensor = Field(description="Rows of the table, from 0, in any shape.")
    table: str | None = Field(None, description="One of `tables`. By default it is the first.")


class Query(Strict):
    ids: Tensor | None = Field(None, description="Rows, each left out of its own neighbours.")
    vectors: Tensor | None = Field(None, description="[..., dim], in place of ids")
    k: int = Field(10, ge=1, le=1024)
    table: str | None = Field(None, description="One of `tables`. By default it is the first.")


class NewSettings(RootModel[dict[str, bool | float]]):
    """New values for any of the description's `settings`."""


class Named(RootModel[dict[str, Any]]):
    """Values by name. Each served method and loss has a path of its own, which lists them."""


class State(RootModel[dict[str, Tensor]]):
    """Weights by state_dict key."""


def _constructor(kind: str, model: type[SAC] | type[Embedding]) -> type[Strict]:
    """Return the schema of a model's arguments. It is read from the constructor's signature."""
    hints = typing.get_type_hints(model.__init__) | {"dtype": Literal["float32", "float64"]}
    listed: dict[Any, Any] = {Sequence[int]: list[int], Sequence[int] | None: list[int] | None}
    fields: dict[str, Any] = {"kind": (Literal[kind], ...)}
    for name, parameter in inspect.signature(model).parameters.items():
        if name == "device":  # the server's to choose
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        default = list(default) if isinstance(default, tuple) else default
        fields[name] = (listed.get(hints[name], hints[name]), default)
    return _create_model(f"New{model.__name__}", __base__=Strict, **fields)


NEW = {"sac": _constructor("sac", SAC), "embedding": _constructor("embedding", Embedding)}


class SparseRows(Strict):
    ids: Tensor
    rows: Tensor


class EmbeddingGradients(Strict):
    loss: float
    d_center: Tensor | SparseRows
    d_context: Tensor | SparseRows


class SacGradients(Strict):
    losses: dict[str, float]
    grads: dict[str, Tensor]


class Running(Strict):
    """The progress of the update that a model is running."""

    operation: str
    finished_steps: int
    steps: int
    key: str | None = Field(None, description="The request's Idempotency-Key, if it has one.")


class Description(Strict):
    """A model as of its last stored change."""

    name: str
    kind: Literal["sac", "embedding", "fused"]
    options: dict[str, Any]
    bytes: int
    state_bytes: int | None = Field(None, description="The size of the arrays in its state.")
    running: Running | None = None
    stored: int | None = None
    updates: int | None = None
    steps: int | None = None
    settings: dict[str, bool | float] = Field({}, description="What PATCH can change.")
    tables: list[str] = Field([], description="What /rows and /neighbours can read.")
    methods: dict[str, Any] = Field({}, description="A fused model's methods and their arguments.")
    not_durable: list[str] = Field([], description="Its attributes that are not stored.")


class Snapshot(Strict):
    name: str
    bytes: int
    taken: str = Field(description="In UTC.")


class Snapshots(Strict):
    snapshots: list[Snapshot]


class Rows(Strict):
    rows: list[Any] = Field(description="[..., dim]")


class Neighbours(Strict):
    ids: list[Any] = Field(description="[..., k], the nearest first")
    similarities: list[Any] = Field(description="[..., k] cosines")


class LossGradients(Strict):
    loss: float
    grads: dict[str, Tensor]


class LossNames(Strict):
    losses: dict[str, list[str]] = Field(description="Each loss's arguments, in order.")


class Names(Strict):
    models: list[str]
    damaged: list[str] = Field([], description="Stored models that could not be loaded, if any.")


class Stored(Strict):
    stored: int


class Metrics(Strict):
    critic_loss: list[float]
    actor_loss: list[float]
    alpha: list[float]


class Action(Strict):
    action: Tensor


class Losses(Strict):
    loss: list[float]


class Status(Strict):
    status: str


class Info(Strict):
    versions: dict[str, str]
    backend: str
    device: str
    limits: dict[str, int]


class Fault(Strict):
    code: str
    field: str | None
    message: str
    finished_steps: int | None = Field(None, description="For `stopped`: the steps that stand.")


class Error(Strict):
    error: Fault
