"`value` in the precision of `x`, so that a Float64 setting doesn't widen Float32 work."
like(x, value) = convert(eltype(x), value)

"`max(x, 0)`, with slope 0 at 0."
relu(x) = ifelse(x <= 0, zero(x), x)

"Exponential linear unit (Clevert et al. 2015, arXiv:1511.07289)."
elu(x) = ifelse(x > 0, x, expm1(min(x, zero(x))))

"Sigmoid linear unit (Elfwing et al. 2017, arXiv:1702.03118)."
silu(x) = x * sigmoid(x)

"Gaussian error linear unit, in its exact form (Hendrycks and Gimpel 2016, arXiv:1606.08415)."
gelu(x) = x * like(x, 0.5) * (1 + erf(x * like(x, sqrt(0.5))))

"`log(1 + exp(x))`, without overflow."
softplus(x) = relu(x) + log1p(exp(ifelse(x > 0, -x, x)))

"An affine layer. `layer.weight` is `(inputs, outputs)`, which is torch's layout in memory."
dense(layer, x) = layer.weight' * x .+ layer.bias

"Normalise each column, then scale and shift it (Ba et al. 2016, arXiv:1607.06450)."
function layer_norm(x, scale, shift)
    centred = x .- sum(x; dims = 1) ./ size(x, 1)
    variance = sum(abs2, centred; dims = 1) ./ size(x, 1)
    return centred .* inv.(sqrt.(variance .+ like(x, 1.0e-5))) .* scale .+ shift
end

"Zero each element with probability `rate`, and scale the rest to keep the mean."
function dropout(rng::AbstractRNG, x, rate)
    kept = rand(rng, Float32, size(x)) .>= Float32(rate)
    return ifelse.(kept, x .* like(x, 1 / (1 - rate)), like(x, 0))
end
