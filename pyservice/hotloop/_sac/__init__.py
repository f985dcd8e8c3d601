"""Soft Actor-Critic: `options` and `layout` describe an agent, `learner`, `policy` and `gradients`
run its programs, `replay` stores its experience, and `agent` is the public class."""

from hotloop._sac.agent import SAC

__all__ = ["SAC"]
