"""Python's side of a step: what it reads, and what it changes.

A compiled step doesn't run the function's Python again, so it is right only while everything that
Python read is unchanged. While a step is recorded, `tracer` sees each piece of code start and tells
`walk` which names it can read (`bytecode`). Its `visitor` takes `snapshots` of the state behind
those names. They serve three times: to find what the step changed (`effects`), to undo that, and as
`guards` on every later call. `numbers` has the proxies that take the place of changing numbers,
and `arithmetic` what Python computes from those.

What can't be left out, such as a log or a NumPy sampler, really runs. `script` describes those host
calls, and `replay` makes them. While they are recorded, `values` has the proxy for their results,
and `templates` turns their arguments into formulas.
"""
