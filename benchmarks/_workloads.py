"""Every workload by name. A workload's libraries are imported only when it is built."""

import importlib
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks._measure import Contender, Workload
from benchmarks._setup import NO_LOOP_GRAPH, Setup


class Recipe(NamedTuple):
    builder: str
    sizes: dict[str, object]

    def build(self, setup: Setup) -> Workload:
        module, name = self.builder.split(".")
        built = getattr(importlib.import_module(f"benchmarks.{module}"), name)(setup, **self.sizes)
        if setup.device == "cpu":
            return built
        return {
            name: _with_loop_graphs(x, "off" if NO_LOOP_GRAPH in name else "on")
            for name, x in built.items()
        }


def _with_loop_graphs(contender: Contender, setting: str) -> Contender:
    """Fix hotloop's choice, which it would otherwise make by timing both ways as it runs."""

    def fixed(work: Callable[[], Any]) -> Any:
        os.environ["HOTLOOP_LOOP_GRAPHS"] = setting
        return work()

    answer = contender.answer and partial(fixed, contender.answer)
    return contender._replace(run=partial(fixed, contender.run), answer=answer)


def _steps_for(products: int) -> int:
    """`products` is about the number of multiply-adds in a step."""
    return 1000 if products < 1.5e7 else 300 if products < 1.5e8 else 100


def _sac(obs_dim: int, action_dim: int, width: int, batch: int) -> Recipe:
    sizes = {"obs_dim": obs_dim, "action_dim": action_dim, "width": width, "batch": batch}
    steps = _steps_for(16 * batch * width * (obs_dim + action_dim + width))
    return Recipe("_sac.workload", sizes | {"steps": steps})


def _mlp(*widths: int, batch: int, activation: str = "relu") -> Recipe:
    steps = _steps_for(3 * batch * sum(a * b for a, b in itertools.pairwise(widths)))
    sizes = {"widths": widths, "batch": batch, "steps": steps, "activation": activation}
    return Recipe("_mlp.workload", sizes)


def _zoo(model: str, steps: int, **options: object) -> Recipe:
    return Recipe("_zoo.workload", {"model": model, "steps": steps, **options})


STATED = {
    "sac-small": _sac(3, 1, 64, 100),
    "sac-default": _sac(17, 6, 256, 256),
    "embedding-grad": Recipe(
        "_embedding.gradient", {"vocab": 100_277, "dim": 2, "batch": 100, "steps": 2000}
    ),
    "embedding-sgd": Recipe(
        "_embedding.sgd", {"vocab": 100_277, "dim": 128, "batch": 1024, "steps": 500}
    ),
    "linear": _mlp(784, 10, batch=32),
    "mlp": _mlp(32, 64, 64, 1, batch=64),
}

_SAC_SHAPES = [(5, 2, 16, 32), (11, 3, 50, 77), (24, 4, 100, 100), (39, 12, 200, 50)]
_SAC_SHAPES += [(27, 8, 300, 130), (17, 6, 512, 128)]
_MLP_SHAPES = [((7, 16, 16, 2), 20), ((19, 45, 45, 3), 100), ((100, 130, 130, 5), 37)]
_MLP_SHAPES += [((60, 250, 250, 10), 200), ((33, 512, 512, 7), 64)]

OTHER_SHAPES = {
    **{"sac-{0}+{1}-{2}-{2}-b{3}".format(*shape): _sac(*shape) for shape in _SAC_SHAPES},
    **{f"mlp-{'-'.join(map(str, w))}-b{n}": _mlp(*w, batch=n) for w, n in _MLP_SHAPES},
    # No zeros to skip.
    "mlp-32-64-64-1-b64-tanh": _mlp(32, 64, 64, 1, batch=64, activation="tanh"),
    "mlp-60-250-250-10-b200-tanh": _mlp(60, 250, 250, 10, batch=200, activation="tanh"),
}

ZOO = {
    "lenet": _zoo("images.lenet", 16),
    "resnet-bn": _zoo("images.resnet", 24),
    "transformer": _zoo("sequences.transformer", 32),
    "lstm": _zoo("sequences.lstm", 48),
    "ln-gelu-mlp": _zoo("dense.residual_mlp", 100),
    "softmax-1000": _zoo("dense.classifier", 200),
    "ensemble-bmm": _zoo("dense.ensemble", 400),
    "mf-dense-adam": _zoo("dense.factorisation", 200),
    "pinn-f32": _zoo("dense.burgers", 300, dtype="float32"),
    "pinn-f64": _zoo("dense.burgers", 150, dtype="float64"),
    "ppo": _zoo("dense.ppo", 1000),
}

GROUPS = {"shapes": OTHER_SHAPES, "zoo": ZOO}
WORKLOADS = STATED | OTHER_SHAPES | ZOO
