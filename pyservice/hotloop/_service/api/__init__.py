"""The HTTP interface, up to the point where a request becomes a `RawRequest`.

`routes` lists every route once, with the bodies from `schemas`. The app serves that table and
`openapi` describes it, so the two can't disagree. `headers` checks who is asking and in what
format, `transfer` moves bodies within the limits on memory and time, `metrics` counts replies, and
`request_log` lists them. `own_routes` describes the operator's methods and losses.
"""
