"""A light client for hotloop's gradient service. `hotloop_client.torch` adds autograd."""

from hotloop_client._async import AsyncClient, AsyncEmbedding, AsyncSAC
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
from hotloop_client._sync import SAC, Client, Embedding

__all__ = [
    "SAC",
    "AsyncClient",
    "AsyncEmbedding",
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
    "NotFoundError",
    "ProtocolError",
    "Retry",
    "StoppedError",
    "StorageError",
    "TransportError",
    "UnavailableError",
]
