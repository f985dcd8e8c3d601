"""Fit a line through outliers with a loss of your own, written in Julia, on NumPy's memory.

This needs the juliacall host: see "Hosts" in docs/guides/install.md.
"""

import numpy as np

import hotloop

JULIA_SOURCE = """
module RobustFit

using HotLoop
using PythonCall: PyArray

"Quadratic near zero and linear far from it, so that outliers pull little."
huber(r) = ifelse(abs(r) < 1, r^2 / 2, abs(r) - 1 / 2)

loss(w, x, y) = sum(huber.(x' * w .- y)) / length(y)

function step(state, batch, hyper)
    value, grad = value_and_gradient(w -> loss(w, batch.x, batch.y), state.w)
    w, adam = optimise(Adam(hyper.lr), state.w, grad, state.adam)
    return (; w, adam), value
end

"A C-contiguous NumPy array's memory as a Julia array, whose axes are in reverse order."
function shared(array::PyArray{T}) where {T}
    dims = reverse(size(array))
    reverse(strides(array)) == Base.size_to_strides(1, dims...) || error("Pass a contiguous array.")
    return unsafe_wrap(Array, pointer(array), dims)
end

"Take one step for each batch, updating `w` in place. Returns the losses."
function fit!(w, x, y, lr)
    GC.@preserve w x y begin
        state = (; w = shared(w), adam = optimiser_state(Adam(lr), shared(w)))
        data, hyper = (; x = shared(x), y = shared(y)), (; lr)
        loop = compile_loop(step, state; data, hyper)  # traces, and has Enzyme differentiate
        return run!(loop, state; data, hyper)
    end
end

end
"""


def main() -> None:
    hotloop.julia()  # starts Julia, and makes `using HotLoop` work
    from juliacall import Main

    robust_fit = Main.seval(JULIA_SOURCE)

    rng, truth = np.random.default_rng(0), np.float32([2, -1, 0.5])
    x = rng.standard_normal((3000, 64, 3), np.float32)  # [steps, batch, features]
    y = x @ truth
    y[rng.random(y.shape) < 0.05] += 100

    w = np.zeros(3, np.float32)
    losses = np.asarray(robust_fit.fit_b(w, x, y, 0.003))  # juliacall spells `fit!` as `fit_b`
    print(f"loss: {losses[:100].mean():.2f} at first, {losses[-100:].mean():.2f} at the end")
    print("true weights:", *(f"{value:.3f}" for value in truth))
    print("fitted weights:", *(f"{value:.3f}" for value in w))


if __name__ == "__main__":
    main()
