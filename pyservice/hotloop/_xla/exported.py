"""`hotloop.Exported`, which runs a program from a file, without Julia."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from hotloop._arrays import Array, as_array, as_floats, describe_first
from hotloop._bridge import Port
from hotloop._checkpoint import StrPath
from hotloop._errors import DivergenceError, InputError, InputTypeError
from hotloop._lock import ModelLock, reentrant_lock
from hotloop._memory import reserve
from hotloop._settings import check_backend, whole
from hotloop._xla import archive
from hotloop._xla.call import XlaProgram
from hotloop._xla.compiled import CompiledProgram
from hotloop._xla.device import Type, open_device
from hotloop._xla.resident import Resident

_MOST_STEPS = 10**9


class Exported:
    """A program that `export` wrote, run by XLA. It needs only NumPy and jaxlib.

    State and settings start as they were exported, and stay on `device`: "cpu", "cuda" or such as
    "cuda:1". `program[name]` copies one out, and `program[name] = values` copies one in.
    The file at `path` holds code, so open only those that you trust.

        agent.export("policy.zip", batch=1)
        policy = hotloop.Exported("policy.zip")
        action = policy.run({"hyper.obs": obs[None]})["output.action"]
    """

    def __init__(self, path: StrPath, *, device: object = "cpu") -> None:
        place = check_backend("xla", device)[1] or "cpu"
        source, arrays = archive.read(path)
        self._program = XlaProgram(CompiledProgram(source, open_device(place)), reentrant_lock())
        self._kept: dict[str, Resident] = {}
        self._lock = ModelLock()
        for name, array in arrays.items():
            self[name] = array

    @property
    def ports(self) -> dict[str, Port]:
        """Each array's `role`, `dtype` and `shape`, by name."""
        return dict(self._program.ports)

    def __iter__(self) -> Iterator[str]:
        """The names that `program[name]` can read."""
        return iter(list(self._kept))

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("An Exported can't be pickled or copied. Open its file again.")

    def __getitem__(self, name: str) -> Array:
        self._require(name, "state", "hyper")
        if name not in self._kept:
            raise InputError(f"{name} has no value yet. Assign one.")
        return self._kept[name].copy()

    def __setitem__(self, name: str, values: object) -> None:
        port = self._require(name, "state", "hyper")
        array, device = (
            _checked(name, values, port.dtype, port.shape),
            self._program.compiled.device,
        )
        with self._lock.held():
            kind = Type(port.shape, port.dtype)
            self._kept[name] = Resident(device, self._program.lock, device.put(array), kind)

    def run(
        self, inputs: Mapping[str, Any] | None = None, steps: int | None = None
    ) -> dict[str, Array]:
        """Run `steps` steps, by default as many as the data has, or else one.

        `inputs` holds the `data` ports, each `[steps, ...]`, and `hyper` ones for this call only.
        Returns the `output` ports, each `[steps, ...]`, and the last step's `final` ones. After
        Ctrl-C, or the `DivergenceError` of a failed check, finished steps stand.
        """
        if not isinstance(inputs, Mapping | None):
            raise InputTypeError(f"inputs is a {type(inputs).__name__}, but it must be a mapping.")
        given = {name: as_array(name, values) for name, values in (inputs or {}).items()}
        roles = {name: self._require(name, "data", "hyper").role for name in given}
        if steps is None:
            steps = next((len(x) for n, x in given.items() if roles[n] == "data" and x.ndim), 1)
        steps, results = whole("steps", steps, 1, _MOST_STEPS), {}
        for name, (role, dtype, shape) in self._program.ports.items():
            shape = (steps, *shape) if role in ("data", "output") else shape
            if role in ("output", "final"):
                results[name] = reserve(shape, dtype.name, name, "Run fewer steps.")
            elif name in given:
                given[name] = _checked(name, given[name], dtype, shape)
            elif name not in self._kept:
                way = "Assign it" if role == "state" else "Pass it in inputs"
                raise InputError(f"{name} has no value. {way}, with shape {shape}.")
        with self._lock.held():
            failure = self._program.bind(self._kept | given | results).run(steps)
        if failure is not None:
            # Julia's range counts from 1, but the ids that callers pass count from 0.
            message = re.sub(r"outside 1:(\d+)", r"outside an axis of length \1", failure.message)
            raise DivergenceError(
                f"The run stopped at step {failure.step} (from 0): {message}. That step "
                "stored nothing, and those before it stand."
            )
        return results

    def _require(self, name: str, *roles: str) -> Port:
        ports = self._program.ports
        if not isinstance(name, str) or name not in ports or ports[name].role not in roles:
            raise InputError(
                f"{name!r} is not a {' or '.join(roles)} port of this program. `ports` lists them."
            )
        return ports[name]


def _checked(name: str, values: object, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    array = as_array(name, values)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but it must be {shape}.")
    if dtype.kind == "f":
        floats = as_floats(name, array, dtype)
        if (wrong := np.isnan(floats)).any():
            raise InputError(f"{describe_first(name, floats, wrong)}, but it must be a number.")
        return floats
    with np.errstate(invalid="ignore"):
        exact = array.astype(dtype, copy=False)
    if exact is not array and (wrong := exact != array).any():
        raise InputError(f"{describe_first(name, array, wrong)}, which {dtype} can't hold.")
    return exact
