# Activations, which take one number and are broadcast, and layers, which take a batch of columns.

"`value` in the precision of `x`, so that a Float64 setting doesn't widen Float32 work."
like(x, value) = convert(eltype(x), value)

"""
    relu(x)

`max(x, 0)`, with slope 0 at 0.

```julia
relu.([-1.0, 2.0]) == [0, 2]  # true
```
"""
relu(x) = ifelse(x <= 0, zero(x), x)

"""
    elu(x)

Exponential linear unit (Clevert et al. 2015, arXiv:1511.07289).

```julia
elu(-log(2)) ≈ -0.5  # true
```
"""
elu(x) = ifelse(x > 0, x, expm1(min(x, zero(x))))

"""
    silu(x)

Sigmoid linear unit (Elfwing et al. 2017, arXiv:1702.03118).

```julia
silu(log(3)) ≈ 0.75 * log(3)  # true
```
"""
silu(x) = x * sigmoid(x)

"""
    gelu(x)

Gaussian error linear unit, in its exact form (Hendrycks and Gimpel 2016, arXiv:1606.08415).

```julia
gelu(1.0) - gelu(-1.0) ≈ 1  # true
```
"""
gelu(x) = x * like(x, 0.5) * (1 + erf(x * like(x, sqrt(0.5))))

"""
    softplus(x)

`log(1 + exp(x))`, without overflow.

```julia
softplus(1000.0) == 1000  # true
```
"""
softplus(x) = relu(x) + log1p(exp(ifelse(x > 0, -x, x)))

"""
    dense(layer, x)

An affine layer on each column of `x`. `layer.weight` is `(inputs, outputs)`, which is torch's
layout in memory, and `layer.bias` is `(outputs,)`.

```julia
dense((; weight = ones(2, 1), bias = [10.0]), [1.0 2.0; 3.0 4.0]) == [14 16]  # true
```
"""
dense(layer, x) = layer.weight' * x .+ layer.bias

"""
    layer_norm(x, scale, shift)

Normalise each column of `x`, then apply the vectors `scale` and `shift` (Ba et al. 2016,
arXiv:1607.06450).

```julia
layer_norm([0.0, 1.0e4], [2.0, 2.0], [5.0, 5.0]) ≈ [3, 7]  # true
```
"""
function layer_norm(x, scale, shift)
    centred = x .- sum(x; dims = 1) ./ size(x, 1)
    variance = sum(abs2, centred; dims = 1) ./ size(x, 1)
    return centred .* inv.(sqrt.(variance .+ like(x, 1.0e-5))) .* scale .+ shift
end

"""
    dropout(rng, x, rate)

Zero each element of `x` with probability `rate`, and scale the rest to keep the mean.

```julia
issubset(dropout(CounterRNG(0), ones(8), 0.5), [0, 2])  # true
```
"""
function dropout(rng::AbstractRNG, x, rate)
    kept = rand(rng, Float32, size(x)) .>= Float32(rate)
    return ifelse.(kept, x .* like(x, 1 / (1 - rate)), like(x, 0))
end
