"""Runs a step once, for real, and turns what it does into a `Capture`.

`attempt.capture` is the way in. It gives the step copies of its arguments and proxies for its
changing numbers (`inputs`), and runs it under three observers:

- `dispatch_mode` sees every ATen operation, backward passes included, and lowers it into a graph.
  `memory` keeps the graph's value for each storage, so views and aliases need no rules. `branches`
  turns tests of tensors into checks, and `step_draws` follows the random draws.
- `function_mode` sees the calls of torch's Python API that never become operations, such as
  `.item()`, and the indices that change between steps (`dynamic_indices`).
- `host.tracer` sees the Python.

`optimisers` replaces an optimiser's arithmetic with its rule from the Julia package. `discovery`
finds the calls that must be left to the host, `interception` diverts them, and `host_calls` records
them, with their `operands`. Afterwards all that the step did is undone, so a recording takes no
step.
"""

from hotloop._fuse.capture.attempt import capture
from hotloop._fuse.capture.hints import Hints
from hotloop._fuse.capture.result import Capture

__all__ = ["Capture", "Hints", "capture"]
