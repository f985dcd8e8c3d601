"""Where the contenders run, and which take part."""

from collections.abc import Callable
from typing import Any, NamedTuple

PEERS = ("jax", "torch", "compile", "inductor", "sb3", "sbx", "xla")
NO_LOOP_GRAPH = ", loop in no command buffer"


class TorchForm(NamedTuple):
    compiled: bool = False
    graphed: bool = False
    """As a CUDA graph. A rehearsal on the CPU runs that code uncaptured."""

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A loss function, under `torch.compile` in that form."""
        import torch

        return torch.compile(function, dynamic=False) if self.compiled else function


class Setup(NamedTuple):
    device: str = "cpu"
    native: bool = True
    """Whether the native engine takes part. It needs Julia, and a CPU as the device."""
    peers: frozenset[str] = frozenset(PEERS)
    """JAX always takes part."""

    def configure(self) -> None:
        """Put JAX on the device, and on a GPU have every library compute in full float32."""
        import jax
        import torch

        jax.config.update("jax_platforms", self.device)
        if self.device != "cpu":
            jax.config.update("jax_default_matmul_precision", "highest")
            torch.backends.cudnn.allow_tf32 = False

    def backends(self) -> dict[str, dict[str, str]]:
        """hotloop's contenders, with the arguments that choose each."""
        xla = {"hotloop on XLA": {"backend": "xla", "device": self.device}}
        if self.device != "cpu":
            xla[f"hotloop on XLA{NO_LOOP_GRAPH}"] = xla["hotloop on XLA"]
        return {"hotloop": {}, **(xla if "xla" in self.peers else {})} if self.native else xla

    def jax_forms(self) -> dict[str, dict[str, Any]]:
        """JAX's compiler options. On a GPU it is also given those that hotloop gives XLA."""
        from hotloop._xla.clients import recording_options

        forms: dict[str, dict[str, Any]] = {"": {}}
        if self.device != "cpu":
            forms[", loop in a command buffer"] = dict(recording_options())
        return forms

    def torch_forms(self) -> dict[str, TorchForm]:
        forms = {
            "torch eager": ("torch" in self.peers, TorchForm()),
            "torch.compile": (self.native and "compile" in self.peers, TorchForm(compiled=True)),
            "torch, CUDA graphs": (not self.native, TorchForm(graphed=True)),
        }
        return {name: form for name, (wanted, form) in forms.items() if wanted}
