"""The `hotloop train` command: SAC on a Gymnasium task, with evaluation, a log and checkpoints.

`run` holds the training loop, `tasks` makes and evaluates environments, `settings` reads and writes
`run.json`, and `log` writes the log and the learning curve. The first two import Gymnasium, which
is optional, so the command line imports them only when it trains.
"""
