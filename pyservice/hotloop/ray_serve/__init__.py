"""The gradient service as a Ray Serve application."""

import importlib.util

if not all(map(importlib.util.find_spec, ("ray", "fastapi_offline"))):
    raise ImportError('Ray Serve is missing. In a clone of hotloop, run: pip install ".[ray]"')

from hotloop._service.settings import Limits
from hotloop.ray_serve._application import application, from_config
from hotloop.ray_serve._local import local_ray

__all__ = ["Limits", "application", "from_config", "local_ray"]
