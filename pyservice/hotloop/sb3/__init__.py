"""A drop-in for Stable-Baselines3's SAC: `from hotloop.sb3 import SAC`.

`_algorithm` overrides SB3's `train()` and `predict()` to call `_engine`. `_mirror` and `_buffer`
make the model's tensors and replay buffer share the engine's memory. `_detection` lists what the
engine would not reproduce, such as a hook or a patch, and `_support` turns that into an error.
"""

import importlib.util

if importlib.util.find_spec("stable_baselines3") is None:
    raise ModuleNotFoundError(
        "hotloop.sb3 needs Stable-Baselines3. Run: pip install stable-baselines3",
        name="stable_baselines3",
    )

from hotloop.sb3._algorithm import SAC

__all__ = ["SAC"]
