"""Runs a recorded step on later calls, with none of the step's own Python.

A `variant.Variant` is a compiled `BoundStep`. For each call, `matching` checks that its
preconditions hold, an `invocation` binds the call's tensors to the program's ports, one of the
`runners` takes the steps, and the invocation leaves in Python what eager torch would have left.
`lookahead` finds how many steps of a run a variant holds for, as its counters advance.
`fast_path` generates code that does the same for a single step, in fewer microseconds, and `turns`
uses that for a run whose variants alternate. `gradients` recycles the tensors of `.grad`.
"""
