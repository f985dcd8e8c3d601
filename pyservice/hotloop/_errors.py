"""The exception tree.

HotloopError
├── InputError        also a ValueError: an argument has a wrong value or shape
│   └── CheckpointError   a file is cut, foreign or of a newer format
├── InputTypeError    also a TypeError: an argument is of a wrong kind
├── DivergenceError   training met a value that is not finite, and stopped
└── SetupError        Julia, Enzyme, jaxlib or a GPU could not be found, installed or started
"""


class HotloopError(Exception):
    """The base of every error that hotloop raises."""


class InputError(HotloopError, ValueError):
    """An argument has a wrong value or shape. Nothing was changed."""


class InputTypeError(HotloopError, TypeError):
    """An argument is of a wrong kind. Nothing was changed."""


class CheckpointError(InputError):
    """A file is not a checkpoint that this release can open."""


class DivergenceError(HotloopError):
    """Training met a value that is not finite, and stopped before storing it."""


class SetupError(HotloopError):
    """Julia, Enzyme, jaxlib or a GPU could not be found, installed or started."""
