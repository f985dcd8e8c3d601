"""The HTTP service: gradients of a batch, and models that stay on the server.

A request passes through these parts, in this order:

    server      listens, and shuts down on a signal (`hotloop serve` only)
    connection  drops clients that stall, and bounds headers and the number of connections
    app         finds the route, and dispatches the request
    api/        the table of routes, checks of headers, and the transfer of bodies
    models/     queues the request for its model, and runs it in a thread
    own/        calls the operator's own model, and finds what that changed
    codec/      JSON or safetensors to checked arguments, and results back
    storage/    writes what changed to the model's journal, before the reply is sent

`messages` holds the values that pass between them, `settings` the limits, `code` the operator's
modules and files, and `memory` the budgets that all requests share. The app reaches models only
through `messages.Models`, which is how `hotloop.ray_serve` keeps them in other processes.

Importing this package needs no extra, but most of its modules need `hotloop[serve]`.
"""
