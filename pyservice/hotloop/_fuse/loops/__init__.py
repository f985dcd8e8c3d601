"""Takes a step that loops over updates apart, so that only the loop's body is compiled.

PPO's `train()` makes hundreds of updates, samples before each and may stop early. One program for
all that would be huge, and would depend on every branch. So `search` finds the function with the
loop, and `rewriting` rewrites it from its source: the loop and all around it run as plain Python,
and the body becomes a step of its own, which is recorded once. `variables` finds what the body
takes and gives, and `outline` passes those.
"""
