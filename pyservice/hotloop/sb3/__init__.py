"""Stable-Baselines3 (SB3) by one import: `from hotloop.sb3 import PPO`.

`_accelerated` puts a few methods in front of an SB3 class's own. They run its `train()` and its
policy through `fuse` (`_compiled`, `_acting`), and set the layers' modes quickly (`_modes`).
`_views` lets SB3's own `predict` use both, and `_stand_ins` puts `_quick_forms` in the
place of its copying.

SAC (`_algorithm`) first tries the built-in `_engine`. `_mirror` and `_buffer` make the model's
tensors and replay buffer share the engine's memory. `_support` and `_detection` list what the
engine would not reproduce, such as gSDE, a hook or a patch. With any of those, SAC takes `fuse`.
"""

import importlib.util

if importlib.util.find_spec("stable_baselines3") is None:
    raise ModuleNotFoundError(
        "hotloop.sb3 needs Stable-Baselines3. Run: pip install stable-baselines3",
        name="stable_baselines3",
    )

from hotloop.sb3._algorithm import SAC
from hotloop.sb3._classes import A2C, DDPG, DQN, PPO, TD3, accelerate

__all__ = ["A2C", "DDPG", "DQN", "PPO", "SAC", "TD3", "accelerate"]
