"""Soft Actor-Critic with its own replay buffer, whose updates run as one compiled loop.

`agent` is the public class. `options` and `layout` describe its settings and parameters. `learner`,
`policy` and `gradients` run the compiled programs, and `replay` stores the transitions. The losses
themselves are in `julia/src/models/sac.jl`.
"""

from hotloop._sac.agent import SAC

__all__ = ["SAC"]
