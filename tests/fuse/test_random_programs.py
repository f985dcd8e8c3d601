"""Random programs of views, aliases, and in-place and `_foreach` operations, against eager torch.

A program must give eager's values and gradients. Where eager raises, as when a backward pass needs
a tensor that has since been overwritten, it must raise too.
"""

import random
from types import SimpleNamespace

import pytest
import torch

import hotloop

pytestmark = pytest.mark.host_independent

# Each line works on `t`, a list of 4 × 4 tensors, at random positions a, b and c.
LINES = [
    "t[a] = t[b] * t[c]",
    "t[a] = t[b] + 0.5 * t[c]",
    "t[a] = t[b].tanh()",
    "t[a] = t[b] @ t[c] / 4",
    "t[a] = t[b].clone()",
    "t[a] = t[b]",
    "t[a] = t[b].t()",
    "t[a] = t[b].detach()",
    "t[a] = t[b].data",
    "t[a] = t[b][None].squeeze(0)",
    "t[a] = t[b].reshape(2, 8).reshape(4, 4)",
    "views.append(t[a][:2])",
    "views.append(t[a][1:, ::2])",
    "views.append(t[a].diagonal())",
    "t[a].mul_(0.5)",
    "t[a].add_(t[b].clone(), alpha=0.25)",
    "t[a][1:3].sub_(t[b][:2].clone())",
    "t[a][:, 0] = t[b][1].clone()",
    "t[a].diagonal().zero_()",
    "t[a].copy_(t[b] * 0.5)",
    "views[-1].mul_(1.5)",
    "torch._foreach_mul_([t[a]], 0.75)",
    "torch._foreach_add_([t[a][:2], t[b][2:]], [t[c][2:].clone(), t[c][:2].clone()])",
    "torch._foreach_lerp_([t[a]], [t[b].clone()], 0.25)",
    "torch._foreach_mul_([t[a], t[b], t[a][1]], [0.5, 1.5, -1])",
    "torch._foreach_add_([t[a][1:], t[b][:2]], 0.5)",
    "torch._foreach_copy_([t[a][0], t[b][1]], [t[b][1], t[a][0]])",
    "torch._foreach_neg_([views[-1]])",
    "t[a], t[b] = torch._foreach_mul([t[b], t[c]], 0.5)",
    "with torch.no_grad(): torch._foreach_mul_([s.weight, t[a]], 0.9)",
    "with torch.no_grad(): t[a].add_(0.25)",
    "with torch.no_grad(): torch.add(t[b].clone(), 1, out=t[a])",
    "s.buffer.lerp_(t[a].detach().clone(), 0.5)",
]


def program(seed):
    rng = random.Random(seed)
    lines = [f"a, b, c = {rng.choices(range(4), k=3)}\n{x}" for x in rng.choices(LINES, k=7)]
    return "\n".join(lines)


def learner(source):
    generator = torch.Generator().manual_seed(0)
    weight, buffer = torch.randn(2, 4, 4, generator=generator, dtype=torch.float64).unbind()
    s = SimpleNamespace(weight=torch.nn.Parameter(weight.clone()), buffer=buffer.clone())
    scope = {"torch": torch, "s": s}
    exec("def body(t, views):\n    " + source.replace("\n", "\n    "), scope)
    body = scope["body"]

    def step(x):
        s.weight.grad = None
        t = [s.weight * 1.0, s.weight * x, s.buffer + x, x * 2]
        views = [t[0][:2], t[1][1]]
        body(t, views)
        loss = sum((i + 1) * each.sum() for i, each in enumerate([s.weight, *t, *views]))
        loss.backward()
        return [each.detach().clone() for each in (*t, s.weight, s.weight.grad, s.buffer)]

    return step


XS = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.mark.parametrize("seed", range(120))
def test_a_random_program_gives_eagers_values_and_gradients(seed):
    source = program(seed)
    eager, fused = learner(source), hotloop.fuse(learner(source))
    try:
        expected = [eager(x) for x in XS]
    except RuntimeError:
        with pytest.raises(hotloop.InputError):
            fused.run(XS)
        return
    actual = [fused(XS[0]), *map(list, zip(*fused.run(XS[1:]), strict=True))]
    torch.testing.assert_close(actual, expected, msg=lambda text: f"{text}\n{source}")
