# Gradients against finite differences.

"Central differences of `f`, on ordinary arrays, along `direction`."
function slope(f, xs, direction; h = 1.0e-6)
    moved(t) = f(Any[x .+ t .* d for (x, d) in zip(xs, direction)])
    return (moved(h) - moved(-h)) / 2h
end

"A number that depends differently on every element of `values`."
function weighted_total(values)
    return sum(x -> sum(vec(x) .* cos.(collect(1:length(x)))), values)
end

"Test each `name => (f, xs)`. They are compiled together, so that Enzyme starts once."
function test_gradients(cases)
    points = Any[xs for (_, (_, xs)) in cases]
    found = compiled(points) do all
        Any[value_and_gradient(f, xs) for ((_, (f, _)), xs) in zip(cases, all)]
    end
    rng = Xoshiro(1)
    @testset "$name" for ((name, (f, xs)), (value, grads)) in zip(cases, found)
        @test value ≈ f(xs) rtol = 1.0e-10 atol = 1.0e-10
        for direction in (fractional(rng, xs), fractional(rng, xs))
            @test sum(map(dot, grads, direction)) ≈
                slope(f, xs, direction) rtol = 1.0e-6 atol = 1.0e-6
        end
    end
end
