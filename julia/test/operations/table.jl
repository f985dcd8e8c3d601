# Generated from `IR.OPERATIONS`, so an operation is tested as soon as it is defined.
# `tests/xla/test_graphs.py` runs the same examples on XLA.

@testset "$op" for op in OPERATION_NAMES
    test_operation(op)
end

@testset "Enzyme's gradient of every operation agrees with finite differences" begin
    # A stopped value has no gradient by design, and a scatter that replaces refuses one. Finite
    # differences are too coarse for Float32, and for `gradient`, whose reference they are already.
    names = setdiff(OPERATION_NAMES, [:stop, :scatter, :scatter_extreme, :gradient])
    examples = [e for op in names for e in examples_of(op)]
    filter!(examples) do e
        floats = filter(IR.is_float, [e.body.parameters; e.body.results])
        e.type === Float64 && all(x -> x.type === Float64, floats) &&
            any(IR.is_float, e.body.parameters) && any(IR.is_float, e.body.results)
    end
    @test issubset([:loop, :softmax, :matmul, :pad, :adam], [e.op for e in examples])
    test_gradients([string(e) => gradient_case(e) for e in examples])
end
