"""A light client for hotloop's gradient service. `hotloop_client.torch` adds autograd."""

from hotloop_client._async import AsyncClient
from hotloop_client._async_models import AsyncEmbedding, AsyncSAC
from hotloop_client._async_own import AsyncLoss, AsyncModel
from hotloop_client._errors import (
    AuthenticationError,
    ConflictError,
    DamagedModelError,
    DivergenceError,
    HotloopError,
    InputError,
    InputTypeError,
    LimitError,
    NotFoundError,
    ProtocolError,
    StoppedError,
    StorageError,
    TransportError,
    UnavailableError,
)
from hotloop_client._retry import Retry
from hotloop_client._sync import Client
from hotloop_client._sync_models import SAC, Embedding
from hotloop_client._sync_own import Loss, Model

__all__ = [
    "SAC",
    "AsyncClient",
    "AsyncEmbedding",
    "AsyncLoss",
    "AsyncModel",
    "AsyncSAC",
    "AuthenticationError",
    "Client",
    "ConflictError",
    "DamagedModelError",
    "DivergenceError",
    "Embedding",
    "HotloopError",
    "InputError",
    "InputTypeError",
    "LimitError",
    "Loss",
    "Model",
    "NotFoundError",
    "ProtocolError",
    "Retry",
    "StoppedError",
    "StorageError",
    "TransportError",
    "UnavailableError",
]
