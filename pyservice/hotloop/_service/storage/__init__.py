"""What makes an acknowledged request survive a crash.

`journal` is a model's write-ahead log, in the format that `records` defines. `idempotency` keeps
the replies that a repeated request gets, and `disk` locks the state folder and tracks whether it
can be written. `checkpoints` holds whole models in files: snapshots, uploads and downloads.
"""
