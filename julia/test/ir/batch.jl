@testset "a batch of $op holds what each instance gives" for op in sort!(collect(keys(
        IR.OPERATIONS,
    )))
    op in (:gradient, :variable) && continue
    rng, count = Xoshiro(0), 3
    # No rule depends on the element type, and the reference is compiled anew for each.
    types = IR.operation(op).types
    examples = filter(
        e -> EFFORT > 1 || e.type === (Float64 in types ? Float64 : types[end]),
        examples_of(op),
    )
    for e in examples, varies in (trues(99), isodd.(1:99), iseven.(1:99))
        (; parameters, results) = e.body
        isempty(parameters) && continue
        graph, instances = parameters[1].graph, [example_inputs(e, rng) for _ in 1:count]
        inputs, arrays, batches = IR.Node[], Any[], Pair{IR.Node, IR.Node}[]
        for (i, x) in enumerate(parameters)
            varies[i] || foreach(instance -> instance[i] = instances[1][i], instances)
            push!(inputs, varies[i] ? IR.input(graph, x.type, [length(x), count]) : x)
            push!(
                arrays,
                varies[i] ? stack(instance[i] for instance in instances) : instances[1][i],
            )
            varies[i] && push!(batches, x => inputs[end])
        end
        found = IR.interpret(
            IR.Body(inputs, [IR.batched(y, batches, count) for y in results]),
            arrays,
        )
        expected = [IR.interpret(e.body, instance) for instance in instances]
        for (i, batch) in enumerate(found)
            @test isapprox(vec(batch), vec(stack(ys[i] for ys in expected)); nans = true)
        end
    end
end
