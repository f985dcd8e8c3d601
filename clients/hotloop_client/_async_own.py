"""The asyncio client's handles on the operator's own models and losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hotloop_client._async_models import _Tables
from hotloop_client._handles import LossHandle, MethodHandle
from hotloop_client._own_requests import LossGrad, loss_grad, take_steps

if TYPE_CHECKING:
    from hotloop_client._async import AsyncClient  # noqa: F401 (it is named in quotes)


class AsyncModel(_Tables):
    """A model that `hotloop serve --model` serves. Get one from `AsyncClient.model`.

    Its fused methods are attributes, as on the server: `await model.update(x, y)` takes a step,
    and `await model.update.run(xs, ys)` takes many.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> AsyncMethod:
        return AsyncMethod(self, name, {} if name.startswith("_") else self._methods)

    @property
    def methods(self) -> list[str]:
        """The names of the methods that are served."""
        return list(self._methods)

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Take one step of a method, and return its result.

        `Model.call` describes the arguments.

        Example:
            >>> loss = await model.call("update", xs[0], y=ys[0])
        """
        request = take_steps(self.name, "call", self._methods, method, args, kwargs)
        return await self._client._send(request)

    async def run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Take many steps of a method, and return their results along a first axis.

        `Model.run` describes the arguments.

        Example:
            >>> losses = await model.run("update", xs, ys)
        """
        request = take_steps(self.name, "run", self._methods, method, args, kwargs)
        return await self._client._send(request)


class AsyncMethod(MethodHandle[AsyncModel]):
    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._model.call(self._name, *args, **kwargs)

    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take many steps, as `Model.run` does."""
        return await self._model.run(self._name, *args, **kwargs)


class AsyncLoss(LossHandle["AsyncClient"]):
    """A Julia loss that `hotloop serve --loss` serves. Get one from `AsyncClient.loss`."""

    async def value_and_grad(
        self, /, *args: Any, wrt: Sequence[int | str] = (0,), **kwargs: Any
    ) -> LossGrad:
        """Return the loss's value, and a tuple of its gradients. The server stores nothing.

        `Loss.value_and_grad` describes the arguments.

        Example:
            >>> ridge = await client.loss("ridge")
            >>> value, (dw,) = await ridge.value_and_grad(w, xs[0], wrt=[0])
        """
        return await self._client._send(loss_grad(self._name, self._arguments, args, kwargs, wrt))
