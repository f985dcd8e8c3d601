"""The blocking client's handles on the operator's own models and losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hotloop_client._handles import LossHandle, MethodHandle
from hotloop_client._own_requests import LossGrad, loss_grad, take_steps
from hotloop_client._sync_models import _Tables

if TYPE_CHECKING:
    from hotloop_client._sync import Client  # noqa: F401 (it is named in quotes)


class Model(_Tables):
    """A model that `hotloop serve --model` serves. Get one from `Client.model`.

    Its fused methods are attributes, as on the server: `model.update(x, y)` takes a step, and
    `model.update.run(xs, ys)` takes many.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Method:
        return Method(self, name, {} if name.startswith("_") else self._methods)

    @property
    def methods(self) -> list[str]:
        """The names of the methods that are served."""
        return list(self._methods)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Take one step of a method, and return its result.

        Args:
            method: The method's name.
            *args: Its arguments: arrays, numbers, flags and texts, or dicts of those.
            **kwargs: Like `args`.

        Example:
            >>> loss = model.call("update", xs[0], y=ys[0])
        """
        request = take_steps(self.name, "call", self._methods, method, args, kwargs)
        return self._client._send(request)

    def run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Take many steps of a method, and return their results along a first axis.

        Args:
            method: The method's name.
            *args: Its arguments. Each array has a first axis of steps.
            **kwargs: Like `args`. If there is no array, `steps` says how many steps to take.

        Example:
            >>> losses = model.run("update", xs, ys)
        """
        request = take_steps(self.name, "run", self._methods, method, args, kwargs)
        return self._client._send(request)


class Method(MethodHandle[Model]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._model.call(self._name, *args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take many steps, as `Model.run` does."""
        return self._model.run(self._name, *args, **kwargs)


class Loss(LossHandle["Client"]):
    """A Julia loss that `hotloop serve --loss` serves. Get one from `Client.loss`."""

    def value_and_grad(
        self, /, *args: Any, wrt: Sequence[int | str] = (0,), **kwargs: Any
    ) -> LossGrad:
        """Return the loss's value, and a tuple of its gradients. The server stores nothing.

        Args:
            *args: The Julia function's arguments. Ids count from 1, as in Julia.
            wrt: The arguments whose gradients are wanted, by position or by name.
            **kwargs: Like `args`.

        Example:
            >>> value, (dw,) = client.loss("ridge").value_and_grad(w, xs[0], wrt=[0])
        """
        return self._client._send(loss_grad(self._name, self._arguments, args, kwargs, wrt))
