"""ATen operations as functions of symbolic values.

Importing a module of rules enters them in the table. An operation with no rule goes through torch's
own decomposition of it.
"""

from . import (  # noqa: F401
    _activations,
    _arithmetic,
    _convolution,
    _embedding,
    _factories,
    _factorisations,
    _indexing,
    _layers,
    _linalg,
    _ordering,
    _pooling,
    _random,
    _recurrent,
    _reductions,
    _resampling,
    _sparse,
    _special,
    _views,
)
from ._lower import Write, lower
from ._scan import Cell, Operands, Scan, gradients
from ._strided import read_strided, write_strided
from ._table import Weak as weak
from ._through_views import gather_rows, scatter_through

__all__ = [
    "Cell",
    "Operands",
    "Scan",
    "Write",
    "gather_rows",
    "gradients",
    "lower",
    "read_strided",
    "scatter_through",
    "weak",
    "write_strided",
]
