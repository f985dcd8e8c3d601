"""A drop-in for Stable-Baselines3's SAC: `from hotloop.sb3 import SAC`."""

import importlib.util

if importlib.util.find_spec("stable_baselines3") is None:
    raise ModuleNotFoundError(
        "hotloop.sb3 needs Stable-Baselines3. Run: pip install stable-baselines3",
        name="stable_baselines3",
    )

from hotloop.sb3._algorithm import SAC

__all__ = ["SAC"]
