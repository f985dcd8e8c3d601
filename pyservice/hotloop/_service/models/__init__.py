"""The work that requests ask for.

`local` keeps a queue for each model, and runs its requests one at a time in a thread. A model's
`owner` applies each request and stores what it changed. The owner knows a model only as a
`kind.ServedModel`, which `sac`, `embedding` and the package `own` implement. `tables` reads their
embeddings. `job` splits a long update into short runs, so that it can be watched and stopped.

`stateless` runs the `gradients` and `losses` that need no stored model. `sizes` works out what a
model would take before it is allocated, and `fast_path` lets very small requests skip the thread.
"""
