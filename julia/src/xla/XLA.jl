"""
The StableHLO modules that XLA runs, whether Python hands them to jaxlib or Julia to Reactant.jl.

`IR.atomic_stablehlo` prints one step as the function `@step`. Calling a device once for each step
would cost more than a small step does, so this module prints the `@main` that repeats `@step` in a
`while` loop on the device.

    @main(inputs..., steps) -> (results..., status)

- The inputs are the `state`, `data` and `hyper` ports, and the results the `state`, `output` and
  `final` ones, each in the program's order.
- Shapes are static, so `data` and `output` arrays have room for a fixed number of steps, the
  capacity. `steps` is an `Int32` from 1 to that.
- `status` is two `Int32`s: the steps that were finished, and the number of the check that stopped
  the loop, or 0. The states are those after the last finished step.

Exported programs store these modules, so the signature is part of that file format.
"""
module XLA

using ..IR: IR, Port, Program, Shape

include("text.jl")
include("bundles.jl")
include("loop.jl")

end
