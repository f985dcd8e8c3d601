"""Functions of tensors, in groups. Each is compared with eager torch, and so is its gradient.

A function's parameters name its inputs, from `inputs`.
"""

import math

import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

INF, NAN = math.inf, math.nan


def inputs(dtype):
    torch.manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, dtype=dtype)

    def given(values):
        return torch.tensor(values, dtype=dtype)

    edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 6, 21, 50]
    return {
        "x": normal(4, 6),
        "y": normal(4, 6),
        "v": normal(6),
        "s": normal(),
        "w": normal(5, 6),
        "t": normal(2, 3, 4),
        "u": normal(2, 4, 5),
        "image": normal(2, 4, 7, 6),
        "filters": normal(6, 4, 3, 2),
        "long": normal(3, 70),
        "empty": normal(0, 6),
        "p": torch.rand(4, 6, dtype=dtype) * 0.9 + 0.05,
        "q": torch.rand(4, 6, dtype=dtype) * 5 + 0.1,
        "kinks": given(edges + [-x for x in edges]),
        "wild": given([NAN, INF, -INF, 0, -0.0, 1, -1, 0.3, -2.5, 7]),
        "ties": given([[1, 3, 3, 0, 0, 2], [2, 2, 2, 2, 2, 2], [0, -1, 0, -1, 5, 5], [0] * 6]),
        "holes": given([[1, NAN, 3, NAN], [INF, 2, -INF, 0], [-INF] * 4]),
        "i": torch.tensor([[7, -7, 0, 3, -1, 12], [2, 5, -9, 1, 1, -4]]),
        "j": torch.tensor([2, -2, 3, -3, 1, 5]),
        "small": torch.tensor([3, -1, 4, 1, -5, 9], dtype=torch.int32),
        "ids": torch.tensor([2, 0, 3, 2]),
        "back": torch.tensor([-1, 0, -4, 2]),
        "pairs": torch.tensor([[0, 4], [2, 2], [4, 1], [0, 3]]),
        "m": normal(4, 6) > 0,
        "n": normal(6) > 0,
    }


def each(functions, source, names, *calls):
    """A case for each named function of `source` in each call. A call takes it as `f`."""
    for name in names.split():
        for number, call in enumerate(calls):
            functions[f"{name} {number}"] = (call, getattr(source, name))
    return functions


def changed(x, change):
    x = x.clone()
    change(x)
    return x


def assigned(x, index, value):
    return changed(x, lambda x: x.__setitem__(index, value))


def through(module, *args, **kwargs):
    """A module's result, with its parameters and buffers."""
    return module(*args, **kwargs), list(module.parameters()), list(module.buffers())


def modules():
    torch.manual_seed(0)
    return {
        "linear": nn.Linear(4, 3),
        "bilinear": nn.Bilinear(6, 6, 2),
        "batch": nn.BatchNorm1d(6),
        "batch_eval": nn.BatchNorm1d(6).eval(),
        "batch_plain": nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        "instance": nn.InstanceNorm1d(3, affine=True),
        "gru_cell": nn.GRUCell(6, 6),
        "lstm_cell": nn.LSTMCell(6, 6),
        "gru": nn.GRU(4, 3),
        "attention": nn.MultiheadAttention(4, 2, batch_first=True),
        "encoder": nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
        "weight_norm": nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
    }


UNARY = {}
each(
    UNARY,
    torch,
    "abs neg sign exp expm1 exp2 log log1p log2 log10 sqrt rsqrt reciprocal square tanh sigmoid "
    "sin cos atan asin acos sinh cosh asinh acosh atanh erf erfc erfinv floor ceil round trunc "
    "frac relu nan_to_num isnan isinf isfinite signbit logical_not lgamma",
    lambda f, kinks: f(kinks),
    lambda f, wild: f(wild.detach()),
    lambda f, p: f(p),
)
each(UNARY, torch, "tan logit sinc", lambda f, p: f(p))
each(UNARY, torch, "abs neg sign exp sqrt floor round relu bitwise_not isinf", lambda f, i: f(i))
each(
    UNARY,
    F,
    "relu6 elu selu celu gelu silu mish softplus softsign leaky_relu hardtanh hardsigmoid "
    "hardswish logsigmoid tanhshrink softshrink hardshrink",
    lambda f, kinks: f(kinks),
    lambda f, x: f(x),
)
UNARY |= {
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "activations in place": lambda x: [f(x * 1, inplace=True) for f in (F.relu, F.elu, F.silu)],
    "elu's alpha": lambda kinks: (F.elu(kinks, 0.3), F.leaky_relu(kinks * 1, 0.2, inplace=True)),
    "softplus' options": lambda kinks: F.softplus(kinks, 2, 3),
    "threshold": lambda kinks: F.threshold(kinks, 0.5, 9),
    "prelu": lambda x, v: F.prelu(x, v),
    "glu": lambda x: F.glu(x),
    "decimals": lambda x: (x.round(decimals=1), (x * 100).round(decimals=-1)),
    "powers": lambda q: [q**n for n in (0, 1, 2, 3, 4, 5, -1, -2, -3, 0.5, -0.5, 1.7)],
    "powers at kinks": lambda kinks: [kinks**n for n in (1, 2, 3, 0.5, -1)],
    "powers that wrap around": lambda j: (2 * j + 1) ** (j + 61),
    "powers of a number": lambda x, j: (2**x, 0.9**j, 2**j, j**3, j ** j.flip(0), j**0.5),
    "casts": lambda x, m: ((x * 3).long(), x.int(), x.bool(), m.float(), x.double(), x.float()),
    "far erfinv": lambda p: torch.erfinv(1 - p**4),
    "digamma": lambda kinks, wild: (kinks.detach().digamma(), wild.detach().digamma()),
    "trigamma": lambda x: x.double().digamma(),
}

BINARY = {}
each(
    BINARY,
    torch,
    "add sub mul div maximum minimum fmax fmin eq ne lt le gt ge "
    "logical_and logical_or logical_xor",
    lambda f, x, v: f(x, v),
    lambda f, wild: f(wild.detach()[:, None], wild.detach()),
    lambda f, ties: f(ties, ties.flip(0)),
    lambda f, i, small: f(i, small),
    lambda f, small, s: f(small, s.double()),
)
each(
    BINARY,
    torch,
    "remainder fmod floor_divide",
    lambda f, i, j: (f(i, j), f(i, 3), f(i, -2.5)),
    lambda f, kinks: f(kinks.detach()[:, None], kinks.detach()),
    lambda f, x: f(x.detach(), 0.1),
)
each(BINARY, torch, "atan2 hypot logaddexp copysign remainder fmod", lambda f, x, y: f(x, y))
each(BINARY, torch, "logaddexp hypot", lambda f, wild: f(wild.detach()[:, None], wild.detach()))
each(BINARY, torch, "pow xlogy", lambda f, q, p: f(q, p))
each(BINARY, torch, "bitwise_and bitwise_or bitwise_xor", lambda f, i, j, m, n: (f(i, j), f(m, n)))
each(BINARY, torch, "add mul maximum minimum lt eq", lambda f, m, n: f(m, n))
BINARY |= {
    "numbers": lambda x, i, m: (1 - x, 2 / x, i * 0.5, i + 2, m * 2, m + 0.5, m * True, i > 0.5),
    "0-d promotion": lambda x, s, small, j: (x * s.double(), small + j[0], s * j, s + s.double()),
    "alpha": lambda x, y, i: (x.add(y, alpha=0.3), x.sub(y, alpha=-2), i.add(i, alpha=3)),
    "rounding modes": lambda i, j, x: [
        torch.div(a, j, rounding_mode=mode) for mode in ("trunc", "floor") for a in (i, x * 9)
    ],
    "shifts": lambda i, ids: (i << 2, i >> 1, i[:, :4] << ids, i[:, :4] >> ids),
    "addcmul": lambda x, y, q: (x.addcmul(y, q, value=0.3), x.addcdiv(y, q, value=-2)),
    "lerp": lambda x, y, p: [x.lerp(y, weight) for weight in (0, 0.005, 0.7, 1, p)],
    "clamp": lambda kinks: (kinks.clamp(-1, 2), kinks.clamp(min=0), kinks.clamp(3, 1)),
    "clamp by tensors": lambda ties: ties.clamp(ties[0], ties[1]),
    "clamp keeps NaN": lambda wild, i: (wild.detach().clamp(-1, 2), i.clamp(0.5), i.clamp(max=2)),
    "where": lambda m, x, v, j: (
        torch.where(m, x, v),
        torch.where(m, x, 0),
        torch.where(m, j, 0.5),
    ),
    "masked_fill": lambda x, n, s: (x.masked_fill(n, -1e9), x.masked_fill(n, s)),
    "isclose": lambda x, ties: (torch.isclose(x, x + 1e-7), torch.isclose(ties, ties[0])),
    "in place": lambda x, y, j: changed(
        x, lambda x: x.mul_(0.9).add_(y, alpha=0.1).sub_(j).tanh_()
    ),
    "in place narrows": lambda x, y: changed(x, lambda x: x.add_(y.double()).clamp_(-1, 1)),
    "empty": lambda empty, v: (empty + v, empty.exp(), empty > 0),
}

REDUCTIONS = {}
each(
    REDUCTIONS,
    torch,
    "sum mean prod amax amin max min argmax argmin var std var_mean logsumexp "
    "any all median nansum",
    lambda f, t: (f(t, 1), f(t, -1, keepdim=True), f(t, 0)),
    lambda f, ties: f(ties, 1),
    lambda f, holes: f(holes.detach(), 1)[0],
)
each(
    REDUCTIONS,
    torch,
    "sum mean prod max min argmax argmin any all median norm count_nonzero",
    lambda f, x, s: (f(x), f(s)),
    lambda f, ties: f(ties),
)
each(REDUCTIONS, torch, "sum prod max min argmax any all", lambda f, small, i: (f(small), f(i, 1)))
each(REDUCTIONS, torch, "sum max any all cumsum", lambda f, m: f(m, 1))
each(
    REDUCTIONS,
    torch,
    "sum mean prod any all",
    lambda f, empty: (f(empty), f(empty, 0), f(empty, 1)),
)
each(
    REDUCTIONS,
    torch,
    "softmax log_softmax cumsum cumprod cummax cummin logcumsumexp",
    lambda f, t, s: (f(t, 1), f(t, -1), f(s, 0)),
    lambda f, holes: f(holes.detach(), 1),
)
REDUCTIONS |= {
    "axes apart": lambda t: (t.sum((0, 2)), t.mean((0, -1), keepdim=True), t.amax((0, 2))),
    "corrections": lambda x: (x.var(), x.var(0, unbiased=False), x.std(1, correction=2)),
    "a dtype": lambda x, i: (x.sum(dtype=torch.float64), i.mean(dtype=torch.float32)),
    "arg of NaN": lambda holes: (holes.argmax(1), holes.argmin(1), holes.argmax(keepdim=True)),
    "norms": lambda ties: [ties.norm(p, dim=1) for p in (0, 1, 2, 3, INF, -INF)],
    "normalize": lambda x, y: (
        F.normalize(x),
        F.cosine_similarity(x, y),
        F.pairwise_distance(x, y),
    ),
    "renorm": lambda x: x.renorm(2, 0, 2.0),
    "aminmax": lambda x: (x.detach().aminmax(), x.detach().aminmax(dim=0)),
    "cummax ties": lambda ties: (ties.cummax(1), ties.cummin(0)),
}

ORDER = {
    "running sums": lambda long, i, p: (long.cumsum(1), i.cumsum(0), p.detach().cumprod(1)),
    "sort": lambda t, long, s: (t.sort(1), t.sort(descending=True), long.sort(), s.sort()),
    "stable sort": lambda ties, m, small: [
        x.sort(stable=True, dim=-1, descending=d) for x in (ties, m, small) for d in (False, True)
    ],
    "NaN sorts last": lambda wild: [wild.sort(stable=True, descending=d) for d in (False, True)],
    "topk": lambda t, x: (t.topk(2), t.topk(1, 1, largest=False), x.kthvalue(2), x.argsort(0)),
}

LAYOUT = {
    "reshapes": lambda t: (t.view(-1, 4), t.mT.reshape(6, 4), t.flatten(1), t[None].squeeze()),
    "permutes": lambda t, v: (t.permute(2, 0, 1), t.movedim(0, -1).contiguous(), v.t()),
    "slices": lambda t: (t[1], t[:, -1], t[..., 1:3], t[:, ::2, 1::2], t[:, 5:], t[-9:9]),
    "slices of slices": lambda x: (x.flatten()[3:21].view(3, 6)[:, 2:], x.flatten()[1::5]),
    "expand": lambda v, s: (v.expand(3, -1), v[:, None].expand(2, 6, 3), s.expand(2)),
    "split": lambda x: (x.split(4, 1), x.chunk(2, -1), x.split([1, 0, 3]), x.unbind()),
    "cat": lambda x, w, empty, i: (torch.cat([x, empty, w, i]), torch.cat([x, x[:, :1]], -1)),
    "stack": lambda x, y, s: (torch.stack([x, y], -1), torch.stack([s, s * 2])),
    "flip and roll": lambda t: (t.flip(0, 2), t.roll(1, 1), t.roll(-5), t.roll((1, 2), (0, 2))),
    "repeat": lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0), x.tile(2)),
    "repeat by counts": lambda x, ids: x.repeat_interleave(ids, 0, output_size=7),
    "pad": lambda t: (F.pad(t, (1, 2)), F.pad(t, (-1, 2, 1, -2), value=0.5)),
    "pad by edges": lambda image: [F.pad(image, (2, 1, 0, 3), m) for m in ("reflect", "replicate")],
    "diagonals": lambda x, t, v: (x.diagonal(1), t.diagonal(-1, 2, 1), v.diag(), x.diag_embed()),
    "trace": lambda x: x.trace(),
    "triangles": lambda t, m: (t.tril(), t.triu(1), t.tril(-1), m.triu()),
    "unfold": lambda x: (x.unfold(1, 3, 2), x.unfold(0, 2, 2)),
    "as_strided": lambda x: x.detach().as_strided((3, 4), (5, 2), 1),
    "write a row": lambda x, v: assigned(x, 1, v),
    "write a window": lambda t, s: assigned(t, (slice(1, 2), slice(None, None, 2), slice(1, 3)), s),
    "write through a transpose": lambda x: changed(x, lambda x: x.t()[2:4].mul_(3)),
    "write a diagonal": lambda x: changed(x, lambda x: x.diagonal().fill_(2)),
    "write a row of many": lambda long: assigned(long.repeat(30, 1), 17, long[0] * 2),
    "scatters of views": lambda x, y, v: (
        x.slice_scatter(y[:, :3], 1, 1, 6, 2),
        x.select_scatter(v, 0, -1),
        x.diagonal_scatter(v[:4], 1),
    ),
    "factories": lambda x: (
        (torch.zeros(2), torch.ones(2, dtype=torch.int32), torch.full((2,), 3), torch.eye(2, 3)),
        (torch.full_like(x, 0.5), x.new_ones(2), x.new_full((1,), 2), x.new_tensor([1, 2])),
        (torch.arange(5), torch.arange(7, 1, -2), torch.arange(0, 1, 0.3), torch.arange(0)),
        (torch.linspace(-1, 2, 7), torch.linspace(0, 1, 1), torch.logspace(0, 2, 3)),
    ),
    "index": lambda t, ids, back, pairs: (t[..., back], t[ids % 2], t[:, pairs % 3], t[0, 1, ids]),
    "index by several": lambda t, ids, back: (t[ids % 2, :, back], t[:, ids[:, None] % 3, back]),
    "index by one number": lambda x, ids: (x[ids[0]], x[ids.int()], x[ids[:0]]),
    "index_select": lambda t, ids: (t.index_select(2, ids), t.take(ids - 5)),
    "gather": lambda x, pairs, ids: (
        x.gather(1, pairs),
        x.gather(0, ids[None]),
        x.gather(1, pairs[:2]),
    ),
    "take_along_dim": lambda x, pairs: x.take_along_dim(pairs, 1),
    "scatter": lambda x, y, ids: (
        x.scatter(1, ids[:, None], y[:, :1]),
        x.scatter(0, ids[None], 2.5),
    ),
    "scatter_add": lambda x, y, pairs: x.scatter_add(1, pairs, y[:, :2]),
    "scatter_reduce": lambda x, y, pairs: [
        x.scatter_reduce(1, pairs, y[:, :2], how, include_self=old)
        for how in ("sum", "mean", "amax", "amin")
        for old in (False, True)
    ],
    "index_put": lambda x, v, back, s: (assigned(x, back[:2], v), assigned(x, (..., back[:2]), s)),
    "index_put apart": lambda t, x, back: assigned(t, (back[:2], slice(None), back[2:]), x[:2, :3]),
    "accumulate": lambda x, y, ids: (x.index_put((ids,), y, True), x.index_add(0, ids, y, alpha=2)),
    "index_copy": lambda x, y, ids: (x.index_copy(1, ids[:3], y[:, :3]), x.index_fill(1, ids, 7)),
    "assign by a mask": lambda x, m, n: (assigned(x, m, 0), assigned(x, (slice(None), n), 2.5)),
    "assign rows by a mask": lambda x, v, n: assigned(x, n[:4], v.detach()),
    "masked_scatter": lambda x, m, y: x.masked_scatter(m, y),
    "bincount": lambda ids, v: (ids.bincount(minlength=6), ids.bincount(v[:4].detach(), 4)),
    "quantile": lambda x: x.quantile(0.3, dim=1),
    "searchsorted": lambda long, ties, x: [
        torch.searchsorted(edges.detach().sort()[0], values.detach().contiguous(), right=right)
        for edges, values in ((long[0], x), (long, long[:, :9]), (ties, ties), (ties[0], x))
        for right in (False, True)
    ],
    "bucketize": lambda wild, v: torch.bucketize(wild.detach(), v.detach().sort()[0]),
    "one_hot": lambda pairs: F.one_hot(pairs, 5),
    "embedding": lambda w, pairs: (F.embedding(pairs, w), F.embedding(pairs.int(), w, 2)),
    "embedding by frequency": lambda w, pairs: F.embedding(pairs, w, scale_grad_by_freq=True),
    "embedding's max_norm": lambda w, pairs: F.embedding(pairs, w * 1, max_norm=2),
    "embedding_bag": lambda w, pairs: [
        F.embedding_bag(pairs.flatten(), w, torch.tensor([0, 3, 3, 4]), mode=mode, padding_idx=pad)
        for mode in ("sum", "mean", "max")
        for pad in (None, 2)
    ],
    "weighted bags": lambda w, pairs, x: F.embedding_bag(
        pairs, w, mode="sum", per_sample_weights=x[:, :2]
    ),
}

LAYERS = {
    "products": lambda x, w, v, t, u: (x @ w.T, x @ v, v @ v, t @ u, t @ x, v.outer(v)),
    "empty products": lambda empty, w: (empty @ w.T, empty.T @ empty),
    "integer product": lambda i: i @ i.T,
    "addmm": lambda x, w, s: (s.addmm(x, w.T, beta=0.5, alpha=2), (s * NAN).addmm(x, w.T, beta=0)),
    "baddbmm": lambda t, u, v, x: (v[:5].baddbmm(t, u), v[:5].addbmm(t, u), v[:4].addmv(x, v)),
    "einsum": lambda t, u, x: (torch.einsum("bij,bjk->ki", t, u), torch.einsum("ij,ij->i", x, x)),
    "cross": lambda x, y: torch.linalg.cross(x[:, :3], y[:, :3]),
    "cdist": lambda x, w, long: (
        torch.cdist(x, w),
        torch.cdist(x, w, 1),
        torch.cdist(long.T, x.T[:, :3]),
    ),
    "pdist": lambda x, ties: (F.pdist(x), F.pdist(ties, 1)),
    "inverse": lambda x, image: (x[:, :4].inverse(), image[0, :2, :3, :3].inverse()),
    "solve": lambda x, y: [
        torch.linalg.solve(x.detach()[:, :4], b.detach(), left=left)
        for b, left in ((y, True), (y[:, 0], True), (y.T, False))
    ],
    "slogdet": lambda x, image: [a.detach().slogdet() for a in (x[:, 1:5], image[..., :3, :3])],
    "cholesky": lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)),
    "solve_triangular": lambda x, y: [
        torch.linalg.solve_triangular(x[:, :4] + 4 * torch.eye(4), y[:, :4], upper=up, left=left)
        for up in (False, True)
        for left in (False, True)
    ],
    "layer_norm": lambda x, v, t: (F.layer_norm(x, [6], v, v * 2), F.layer_norm(t, [3, 4])),
    "group_norm": lambda image, v: F.group_norm(image, 2, v[:4], v[2:]),
    "rms_norm": lambda x, v: F.rms_norm(x, [6], v),
    "linear": lambda t, layers: through(layers["linear"], t),
    "bilinear": lambda x, y, layers: through(layers["bilinear"], x, y),
    "batch norm": lambda x, layers: through(layers["batch"], x),
    "batch norm in eval": lambda x, layers: through(layers["batch_eval"], x),
    "batch norm of images": lambda image, layers: through(layers["batch_plain"], image),
    "instance norm": lambda t, layers: through(layers["instance"], t),
    "weight norm": lambda x, layers: through(layers["weight_norm"], x),
    "GRUCell": lambda x, y, layers: through(layers["gru_cell"], x, y),
    "LSTMCell": lambda x, layers: through(layers["lstm_cell"], x),
    "GRU": lambda t, layers: through(layers["gru"], t),
    "MultiheadAttention": lambda t, layers: through(layers["attention"], t, t, t),
    "TransformerEncoderLayer": lambda t, layers: through(layers["encoder"], t),
    "attention": lambda image, m: [
        F.scaled_dot_product_attention(image, image * 2, image.flip(2), **options)
        for options in ({}, {"is_causal": True}, {"attn_mask": m.flatten()[:7, None], "scale": 0.3})
    ],
    "conv2d": lambda image, filters, v: (
        F.conv2d(image, filters, v),
        F.conv2d(image, filters, None, (2, 1), (1, 2), (1, 2)),
        F.conv2d(image, filters[:, :2], v, padding=1, groups=2),
    ),
    "conv1d": lambda image, filters: F.conv1d(image[..., 0], filters[..., 0], stride=2, padding=1),
    "conv_transpose2d": lambda image, filters, v: F.conv_transpose2d(
        image, filters[:4, :3], v, 2, 1, 1, groups=2
    ),
    "max_pool": lambda image, ties: (
        F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(ties[None], 2),
    ),
    "avg_pool": lambda image: (
        F.avg_pool2d(image, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(image, (2, 3), padding=1, count_include_pad=False),
        F.adaptive_avg_pool2d(image, (3, 4)),
        F.adaptive_avg_pool2d(image, 1),
    ),
    "adaptive pools": lambda image: (
        F.adaptive_max_pool1d(image[0], 1),
        F.adaptive_max_pool2d(image, (3, 4), return_indices=True),
        F.adaptive_max_pool3d(image, (3, 2, 4)),
        F.adaptive_avg_pool3d(image, (3, 2, 4)),
    ),
    "smooth interpolation": lambda image: (
        F.interpolate(image, (9, 4), mode="bicubic"),
        F.interpolate(image, (3, 4), mode="bilinear", antialias=True),
        F.interpolate(image, scale_factor=0.6, mode="bicubic", antialias=True),
    ),
    "grouped-query attention": lambda image: F.scaled_dot_product_attention(
        image, image[:, :2].sin(), image[:, 2:].cos(), enable_gqa=True
    ),
    "avg_pool of integers": lambda i: F.avg_pool2d(i[None], 2),
    "grid_sample": lambda image, t: F.grid_sample(
        image.detach(), t.detach().view(2, 3, 2, 2), align_corners=False
    ),
    "interpolate": lambda image: (
        F.interpolate(image, scale_factor=2),
        F.interpolate(image, scale_factor=(1.5, 0.7), mode="nearest-exact"),
        F.interpolate(image, (9, 4), mode="bilinear"),
        F.interpolate(image[0], scale_factor=2.5, mode="linear", align_corners=True),
    ),
    "relu beneath views": lambda t, u, image, filters: (
        (t @ u).relu() @ u.mT,
        F.conv2d(F.conv2d(image, filters[:4]).relu(), filters),
    ),
}


LOSSES = {}
each(
    LOSSES,
    F,
    "mse_loss l1_loss smooth_l1_loss huber_loss",
    lambda f, x, y: [f(x, y, reduction=how) for how in ("none", "mean", "sum")],
    lambda f, ties: f(ties, ties.flip(0)),
)
LOSSES |= {
    "smooth_l1's beta": lambda x, y: F.smooth_l1_loss(x, y, beta=0.3),
    "binary_cross_entropy": lambda p, m, q: F.binary_cross_entropy(p, m.to(p.dtype), q.detach()),
    "saturated probabilities": lambda m, n, s: F.binary_cross_entropy(
        m + 0 * s, (m & n).to(s.dtype)
    ),
    "with logits": lambda x, p, q, kinks: (
        F.binary_cross_entropy_with_logits(x, p, pos_weight=q[0].detach()),
        F.binary_cross_entropy_with_logits(kinks, kinks.detach().sigmoid()),
    ),
    "cross_entropy": lambda x, ids, q: [
        F.cross_entropy(x, ids, weight, ignore_index=ignored, reduction=how)
        for weight, ignored in ((None, -100), (q[0].detach(), 2), (None, 0))
        for how in ("none", "mean", "sum")
    ],
    "cross_entropy's other forms": lambda x, ids, p, u, pairs: (
        F.cross_entropy(x, ids, label_smoothing=0.1),
        F.cross_entropy(x, p),
        F.cross_entropy(x[0], ids[0]),
        F.cross_entropy(u.mT, pairs.T),
    ),
    "kl_div": lambda x, p: F.kl_div(x, p, reduction="batchmean"),
    "margins": lambda x, y, p, m: (
        F.margin_ranking_loss(x, y, m * 2.0 - 1, margin=0.2),
        F.triplet_margin_loss(x, y, p),
        F.cosine_embedding_loss(x, y, m[:, 0] * 2 - 1),
        F.soft_margin_loss(x, p.detach()),
    ),
    "gaussian_nll": lambda x, y, q: F.gaussian_nll_loss(x, y, q),
    "Normal": lambda x, q, y, p: (
        (D.Normal(x, q).log_prob(y), D.Normal(x, q).entropy(), D.Normal(x, q).cdf(y)),
        (D.Normal(x, q).icdf(p), D.kl_divergence(D.Normal(x, q), D.Normal(y, p))),
    ),
    "squashed Normal": lambda x, q, p: D.TransformedDistribution(
        D.Independent(D.Normal(x, q), 1), D.TanhTransform()
    ).log_prob(p),
    "Categorical": lambda x, p, ids: (
        (D.Categorical(logits=x).log_prob(ids), D.Categorical(logits=x).entropy()),
        D.kl_divergence(D.Categorical(logits=x), D.Categorical(p)),
    ),
    "Bernoulli": lambda x, p, m: (
        D.Bernoulli(logits=x).log_prob(m.to(x.dtype)),
        D.Bernoulli(p).entropy(),
    ),
    "Beta": lambda q, p: (D.Beta(q, q.flip(0)).log_prob(p), D.Beta(q, p).entropy()),
    "Gamma": lambda q, p: (D.Gamma(q, p).log_prob(q.flip(0)), D.Laplace(p, q).log_prob(q)),
    "MultivariateNormal": lambda x, y, q: D.MultivariateNormal(x, q[0].diag()).log_prob(y),
    "a gradient penalty": lambda x, w: torch.autograd.grad(
        F.layer_norm(F.silu(F.elu(x @ w.T).tanh()), [5]).softmax(1).pow(2).sum(),
        x,
        create_graph=True,
    )[0].norm(dim=1),
}


def written(change, *tensors):
    copies = [x.detach().clone() for x in tensors]
    return change(*copies), copies


FORMS = {
    "out": lambda x, y, v: written(lambda x, y, v: torch.add(x, v, alpha=2, out=y), x, y, v),
    "out resizes": lambda x: torch.sum(x.detach(), 1, out=x.new_empty(0)),
    "two outs": lambda x, v, j: written(lambda x, v, j: torch.max(x, 0, out=(v, j)), x, v, j),
    "out of a factory": lambda v: written(lambda v: torch.arange(6, out=v), v),
    "out of a decomposition": lambda p, x: written(lambda p, x: torch.logit(p, out=x), p, x),
    "a decomposition in place": lambda wild: written(torch.nan_to_num_, wild),
    "fills": lambda x, y, i, s: written(
        lambda x, y, i, s: (x.zero_(), y.fill_(s), i.copy_(s * 9), s.fill_(3)), x, y, i, s
    ),
    "foreach": lambda x, v, q: written(
        lambda x, v, q: (
            torch._foreach_add([x, v], [q, v], alpha=0.5),
            torch._foreach_mul([x, v], [2, 0.3]),
            torch._foreach_div([x, v], q[0, 0]),
            torch._foreach_norm([x, v]),
            torch._foreach_norm([x, v], INF),
            torch._foreach_max([x, v]),
            torch._foreach_pow(2, [x, v]),
            torch._foreach_addcdiv([x, q], [q, x], [q, q], [0.1, 0.2]),
            torch._foreach_addcmul([x, q], [q, x], [q, q], v[:2].clone()),
        ),
        *(x, v, q),
    ),
    "foreach in place": lambda x, y, v: written(
        lambda x, y, v: (
            torch._foreach_lerp_([x], [y], 0.005),
            torch._foreach_mul_([x, v], 0.9),
            torch._foreach_clamp_min_([x, v], -0.5),
            torch._foreach_copy_([y], [x]),
            torch._foreach_zero_([x]),
        )[:0],
        *(x, y, v),
    ),
}

# Cases where torch's own float64 result is this far off: its series for trigamma is short, and its
# slope for hardsigmoid is a float32.
INEXACT = {"trigamma": 1e-9, "Beta": 1e-9, "hardsigmoid 0": 3e-8, "hardsigmoid 1": 3e-8}

GROUPS = {
    "unary": UNARY,
    "binary": BINARY,
    "reductions": REDUCTIONS,
    "order": ORDER,
    "layout": LAYOUT,
    "layers": LAYERS,
    "losses": LOSSES,
    "forms": FORMS,
}
