"""The gradient service as a Ray Serve application.

`application` deploys two kinds of process. Replicas run the service's own HTTP app, and answer the
routes that store nothing. Owners hold the models and their journals: a hash of a model's name picks
its one owner, so that its requests stay in order whichever replica receives them. Serve's own proxy
stands in front of both, and `guard_proxy` gives it the limits on connections.
"""

import importlib.util

if not all(map(importlib.util.find_spec, ("ray", "fastapi_offline"))):
    raise ImportError('Ray Serve is missing. In a clone of hotloop, run: pip install ".[ray]"')

from hotloop._service.settings import Limits
from hotloop.ray_serve._application import application, from_config
from hotloop.ray_serve._local import local_ray
from hotloop.ray_serve._proxy import guard_proxy

__all__ = ["Limits", "application", "from_config", "guard_proxy", "local_ray"]
