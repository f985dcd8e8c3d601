"""`hotloop.julia_loss`: a Julia function as a Python one, with Enzyme's gradients.

`programs` compiles it for each kind of arguments, `loss` is the public object, and `tensors` joins
it to torch's autograd and to `fuse`. The other half is `julia/src/bridge/losses.jl`.
"""

from hotloop._julia_loss.loss import JuliaLoss, julia_loss

__all__ = ["JuliaLoss", "julia_loss"]
