"""Changes to a step's text that suit one device, or one precision.

They are made here and not by Julia's printer, since an exported program meets its device only when
it is loaded, without Julia.
"""

from __future__ import annotations

import re

_LEFT_FACTOR = re.compile(r"stablehlo\.dot_general (%v\d+),")
_TRANSPOSE = re.compile(
    r"(%v\d+) = stablehlo\.transpose (%v\d+), dims = \[1, 0\] : \(tensor<(\d+)x(\d+)x(f\d+)>\).*"
)
_FEWEST_ROWS = 32


def in_tf32(step: str) -> str:
    return step.replace("precision = [HIGHEST, HIGHEST]", "precision = [HIGH, HIGH]")


def for_cpu(step: str) -> str:
    """Have a product's transposed left factor copied, which gets it XLA's faster CPU kernel.

    XLA would fold a plain transpose into the product, so this one goes by way of three axes.
    """
    factors = set(_LEFT_FACTOR.findall(step))

    def copied(found: re.Match[str]) -> str:
        name, source, depth, rows, element = found.groups()
        half, odd = divmod(int(rows), 2)
        if name not in factors or odd or int(rows) < _FEWEST_ROWS:
            return found[0]
        shapes = f"{depth}x{rows}", f"{depth}x2x{half}", f"2x{half}x{depth}", f"{rows}x{depth}"
        old, split, turned, new = (f"tensor<{shape}x{element}>" for shape in shapes)
        return (
            f"{name}a = stablehlo.reshape {source} : ({old}) -> {split}\n"
            f"{name}b = stablehlo.transpose {name}a, dims = [1, 2, 0] : ({split}) -> {turned}\n"
            f"{name} = stablehlo.reshape {name}b : ({turned}) -> {new}"
        )

    return _TRANSPOSE.sub(copied, step)
