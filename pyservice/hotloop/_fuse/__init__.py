"""`hotloop.fuse`: a PyTorch update function as one compiled program.

A first call takes the function through these stages, each of which hands the next one frozen value:

    capture/    runs it once under torch's modes, and undoes it           -> Capture
      host/       finds the Python state that it reads and changes, and makes its host calls
      lowering/   translates each ATen operation into `graph/`'s nodes
    binding/    finds its states, outputs and preconditions               -> BoundStep
    runtime/    compiles it, and on each call checks, binds and runs it

`pipeline` drives the first two. `fused` is the public object, `driver` chooses how to take its
steps, and `executor` takes them compiled. `cache` keeps a `bucket` of compiled variants for each
signature, and `audit` looks for stale ones. `tree` and `stacking` take arguments apart, and
`schedule` and `epochs` say what each step of many gets. `loops/` makes a step of a long loop's
body, and `debug/` has `verify`, `explain` and `profile`.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, overload

from hotloop._errors import SetupError

if TYPE_CHECKING:
    from hotloop._fuse.fused import Fused


@overload
def fuse(
    function: Callable[..., Any],
    *,
    backend: str = ...,
    verify: bool = ...,
    threads: int | None = ...,
    fallback: bool = ...,
    host: Iterable[Callable[..., Any]] = ...,
) -> Fused: ...
@overload
def fuse(
    *,
    backend: str = ...,
    verify: bool = ...,
    threads: int | None = ...,
    fallback: bool = ...,
    host: Iterable[Callable[..., Any]] = ...,
) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(
    function: Callable[..., Any] | None = None,
    *,
    backend: str = "auto",
    verify: bool = False,
    threads: int | None = None,
    fallback: bool = False,
    host: Iterable[Callable[..., Any]] = (),
) -> Any:
    """Compile a training step, with its backward passes and optimisers, at its first call.

    The result works in place on the step's own parameters, buffers and optimiser state. Call it for
    one step, or call its `run` for many. What can't be compiled faithfully raises a `HotloopError`.

    Args:
        function: A function or method. Left out, `fuse` returns a decorator.
        backend: "native", "xla", or "auto": XLA for CUDA tensors, and otherwise native.
        verify: Take each step eagerly as well, and raise if the two differ by more than rounding.
        threads: The most threads that the native engine may use.
        fallback: Run a step that can't be compiled eagerly from then on, with one warning.
        host: Functions that the step must really call, and not compile. See `hotloop.host`.

    Example:
        >>> @hotloop.fuse
        ... def update(x, y):
        ...     loss = torch.nn.functional.mse_loss(model(x), y)
        ...     optimizer.zero_grad()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss
        >>> loss = update(x, y)
    """
    if function is None:
        return functools.partial(
            fuse, backend=backend, verify=verify, threads=threads, fallback=fallback, host=host
        )
    _prepare_torch()
    from hotloop._fuse.fused import Fused

    return Fused(function, backend, verify, threads, fallback, host)


def _prepare_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise SetupError('hotloop.fuse needs PyTorch. Run pip install ".[torch]" in the clone.')
    import torch

    if torch.__version__ < "2.5":
        raise SetupError(
            f"hotloop.fuse needs PyTorch 2.5 or later, and this is {torch.__version__}. Run "
            "pip install --upgrade torch."
        )
    if torch.__version__ < "2.13":
        # Their decompositions import it, and it runs tensor operations that no recording may see.
        importlib.import_module("torch._dynamo")
