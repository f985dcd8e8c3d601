# The tests that every operation gets.

"Whether two lists of arrays are equal, to a few roundings if they hold floats."
function agree_to_rounding(actual, expected)
    return leaves_agree(actual, expected) do a, e
        T = eltype(e)
        T <: AbstractFloat || return flat(a) == flat(e)
        return all(isapprox.(flat(a), flat(e); rtol = 16eps(T), atol = 4eps(T), nans = true))
    end
end

"What a composite's decomposition gives, in place of its example's results."
function decomposed_results(e, inputs)
    value = IR.operation(e.node).decomposition(e.node)
    results = IR.is_tuple(value) ? IR.results_of(value) : [value]
    return IR.interpret(IR.Body(e.body.parameters, results), inputs)
end

"Test the engine, and the decomposition if there is one, against an operation's reference."
function test_operation(op)
    record, examples = IR.operation(op), examples_of(op)
    @test any(e -> e.node.op === op, examples)
    @testset "$e" for e in examples
        IR.verify(e.body)
        for seed in 1:2
            inputs = example_inputs(e, Xoshiro(seed))
            expected = IR.interpret(e.body, inputs)
            actual = compiled(xs -> traced_results(e, xs), inputs)
            if op === :gradient
                # Its reference is finite differences.
                @test close_values(actual, expected; rtol = 1.0e-7)
            else
                @test agree_to_rounding(actual, expected)
            end
            if e.node.op === op && record.decomposition !== nothing && record.reference !== nothing
                @test agree_to_rounding(decomposed_results(e, inputs), expected)
            end
        end
    end
end

"`(f, floats)`: a loss that weighs an example's float results, and a point where it is finite."
function gradient_case(e)
    rng, inputs = Xoshiro(1), example_inputs(e)
    # An id that is out of range fails a check, so its gradient is never used.
    inputs = Any[eltype(x) === Int64 ? map(id -> mod(id, 3), x) : x for x in inputs]
    floats = findall(IR.is_float, e.body.parameters)
    function f(xs)
        all = copy(inputs)
        all[floats] = [x isa Real && !(x isa HotLoop.Tracer.Traced) ? fill(x) : x for x in xs]
        traces = HotLoop.Tracer.is_tracing()
        results = traces ? traced_results(e, traced_constant.(all)) : IR.interpret(e.body, all)
        kept = results[findall(IR.is_float, e.body.results)]
        return weighted_total([y isa Real ? [y] : y for y in kept])
    end
    signed = fractional(rng, inputs[floats])
    return f, isfinite(f(signed)) ? signed : Any[map(x -> abs(x) + 0.1, xs) for xs in signed]
end

traced_constant(x) = HotLoop.Tracer.number(HotLoop.Tracer.node_of(x))
