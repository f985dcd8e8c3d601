"""`policy.set_training_mode`, without its walk through the layers.

An off-policy algorithm calls it three times for each step of the environment, and that takes
longer than a small network's update.
"""

from __future__ import annotations

from typing import Any

import torch
from stable_baselines3.common.policies import BasePolicy

from hotloop.sb3._origin import is_stock
from hotloop.sb3._patches import PatchSearch
from hotloop.sb3._snapshot import Snapshot


class ModeSwitch:
    """Sets the flags that the policy's own method would. Ask `fits` before each use."""

    def __init__(self) -> None:
        self._policy: BasePolicy | None = None
        self._snapshot = Snapshot()
        self._parameters: list[dict[str, Any]] = []
        self._tables: list[dict[str, Any]] | None = None

    def fits(self, policy: BasePolicy) -> bool:
        """Whether the policy's own method does nothing but set flags, as the libraries' do."""
        if policy is not self._policy or not self._snapshot.is_current():
            snapshot = Snapshot()
            self._tables = _flagged(policy) if _is_plain(policy, snapshot) else None
            self._policy, self._snapshot = policy, snapshot
            self._parameters = [x._parameters for x in policy.modules() if x._parameters]
        return self._tables is not None

    def device(self, policy: BasePolicy) -> torch.device:
        """`policy.device`, which is that of its first parameter, and takes a walk too."""
        if self._parameters and is_stock(getattr(type(policy).device, "fget", None)):
            first: torch.Tensor | None = next(iter(self._parameters[0].values()), None)
            if first is not None:
                return first.device
        return policy.device

    def set(self, mode: bool) -> None:
        for table in self._tables or ():
            table["training"] = mode


def _is_plain(policy: BasePolicy, snapshot: Snapshot) -> bool:
    search, modules = PatchSearch(snapshot), list(policy.modules())
    for module in modules:
        search.methods("", module, "set_training_mode", "train", "__setattr__")
        if snapshot.size(children := module._modules):
            for name in children:
                snapshot.entry(children, name)
    tables = list(map(vars, modules))
    has_own = any("train" in table or "set_training_mode" in table for table in tables)
    return not (search.found or has_own) and all("training" in table for table in tables)


def _flagged(policy: BasePolicy) -> list[dict[str, Any]] | None:
    """The attributes of the modules whose flags follow the mode. Target networks' don't.

    The policy's method shows which they are, on shallow copies that no other thread can see.
    """
    modules, outcomes = list(policy.modules()), []
    copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for mode in (True, False):
        for module in modules:
            children = {name: copies.get(id(child)) for name, child in module._modules.items()}
            vars(copies[id(module)]).update(vars(module), _modules=children, training=None)
        copies[id(policy)].set_training_mode(mode)
        outcomes.append([copy.training for copy in copies.values()])
    pairs = list(zip(*outcomes, strict=True))
    if not set(pairs) <= {(True, False), (None, None)}:
        return None
    return [vars(module) for module, pair in zip(modules, pairs, strict=True) if pair[0]]
