"""The operator's own models: objects with methods that `hotloop.fuse` wraps. This needs torch.

`model` serves one. Each of its `method`s takes the `arguments` that its signature allows, and
`blame` says which of them a failure is due to. `tuning` changes its settings.

`places` finds where the object keeps its state, and `state` reads and writes all of that as named
arrays, with its Python values in `trees`. `shadow` keeps a copy of those arrays as of the last
request. Comparing with it shows what to journal, and writing it back undoes a request that failed.
"""
