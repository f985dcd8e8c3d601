"""PJRT clients of hotloop's own, so that nothing of the user's JAX is started or configured."""

from __future__ import annotations

import importlib
import os
import threading
from typing import Any

import numpy as np

from hotloop._errors import SetupError
from hotloop._xla import cuda_versions

# XLA's defaults, with the loop itself and its branches. XLA drops those that a driver lacks.
COMMAND_BUFFERS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"

_importing = threading.Lock()


def jaxlib(module: str) -> Any:
    """One of jaxlib's modules."""
    # As `import jax` does. Otherwise XLA logs each client that it makes.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    try:
        with _importing:
            importlib.import_module("jaxlib.xla_client")
            return importlib.import_module(f"jaxlib.{module}")
    except ImportError as error:
        raise SetupError(
            f"The XLA back end needs jaxlib 0.10 or later ({error}). In a clone of hotloop, run: "
            'pip install ".[xla]", or ".[cuda]" for a GPU.'
        ) from error


def cpu_client() -> Any:
    # Every run is waited for, so handing it to another thread would only add latency.
    return jaxlib("xla_client").make_cpu_client(asynchronous=False)


def cuda_options(index: int) -> dict[str, Any]:
    """The client takes memory as it needs it, on one GPU, since a simulator shares the card."""
    given = jaxlib("xla_client").generate_pjrt_gpu_plugin_options()
    return {**given, "preallocate": False, "visible_devices": [index]}


def cuda_client(index: int) -> Any:
    xla = jaxlib("xla_client")
    missing = f"device is 'cuda:{index}', but XLA can't use that GPU"
    advice = "Check nvidia-smi, or use device='cpu'."
    if (mismatch := cuda_versions.mismatch()) is not None:
        advice = f"A likely cause: {mismatch}"
    try:
        # A process can load the plug-in only once, so JAX must be the one that does. This finds
        # plug-ins and starts none.
        importlib.import_module("jax._src.xla_bridge")._discover_and_register_pjrt_plugins()
    except ImportError:
        pass
    except Exception as error:
        raise SetupError(f"{missing}: {error}. {advice}") from error
    if not xla.pjrt_plugin_loaded("cuda"):
        raise SetupError(
            f"{missing}: JAX's CUDA plug-in is not installed, or found no driver or GPU. In a "
            f'clone of hotloop, run: pip install ".[{cuda_versions.extra()}]". {advice}'
        )
    try:
        if not xla.pjrt_plugin_initialized("cuda"):
            xla.initialize_pjrt_plugin("cuda")
        client = xla.make_c_api_client("cuda", cuda_options(index))
        client.device_from_local_hardware_id(index)
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"{missing}: {str(error).rstrip('.')}. {advice}") from error
    return client


def compile_options(device_id: int, *, cuda: bool, recorded: bool = False) -> Any:
    """With `recorded`, a GPU is to run whole loops as command buffers."""
    xla = jaxlib("xla_client")
    options = xla.CompileOptions()
    options.device_assignment = xla.DeviceAssignment.create(np.array([[device_id]], np.int32))
    if cuda:
        options.env_option_overrides = recording_options() if recorded else []
        if toolkit := importlib.import_module("jax._src.lib").cuda_path:  # ptxas and libdevice
            options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = toolkit
    elif "--xla_cpu_multi_thread_eigen=" not in os.environ.get("XLA_FLAGS", ""):
        # Only so does XLA compile small products itself, and not hand them to its thread pool.
        options.env_option_overrides = [("xla_cpu_multi_thread_eigen", False)]
    return options


def recording_options() -> list[tuple[str, str | int]]:
    """The options that put loops in command buffers. One that `XLA_FLAGS` sets stays as it is."""
    wanted: dict[str, str | int] = {
        "xla_gpu_enable_command_buffer": COMMAND_BUFFERS,
        # A whole loop counts as one command, and by default fewer than five are not recorded.
        "xla_gpu_graph_min_graph_size": 1,
    }
    flags = os.environ.get("XLA_FLAGS", "")
    return [(name, value) for name, value in wanted.items() if f"--{name}=" not in flags]
