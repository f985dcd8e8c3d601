# `IR.intern` makes a node with no checks, as a faulty pass could.

function forged(op, args, type, dims, attrs = Int[], value = nothing)
    return IR.intern(args[1].graph, op, args, type, dims, attrs, value)
end

@testset "the verifier refuses $name" for (name, text, make) in [
        ("an unknown operation", "no operation `frob`", x -> forged(:frob, [x], Float32, [4, 3])),
        ("a missing argument", "takes 2 arguments, not 1", x -> forged(:add, [x], Float32, [4, 3])),
        ("a stray attribute", "0 attributes", x -> forged(:exp, [x], Float32, [4, 3], [1])),
        ("a wrong size", "should give", x -> forged(:exp, [x], Float32, [5, 3])),
        ("a wrong type", "should give", x -> forged(:exp, [x], Float64, [4, 3])),
        ("a type without a kernel", "not defined", x -> forged(:xor, [x, x], Float32, [4, 3])),
        ("a slice past the end", "1 to 4", x -> forged(:slice, [x], Float32, [4], [1, 1, 0, 1])),
        ("a slice before 0", "to -1", x -> forged(:slice, [x], Float32, [2], [0, -1, 0, 1])),
        ("a pad that overflows", "2 to 5", x -> forged(:pad, [x], Float32, [5, 3], [2, 1, 0, 1])),
        ("a growing reshape", "reshape size", x -> forged(:reshape, [x], Float32, [13])),
        ("an axis twice", "permutation", x -> forged(:permute, [x], Float32, [4, 4], [1, 1])),
        ("float ids", "Int64 ids", x -> forged(:gather, [x, x], Float32, [4, 12])),
        ("a result of one array", "can't take", x -> forged(:result, [x], Float32, [4, 3], [1])),
        ("a loop with no body", "no body", x -> forged(:loop, [x], Float32, [4, 3], [1])),
        ("an endless array", "too large", x -> forged(:broadcast, [x], Float32, [4, 3, 2^62])),
        ("an identity", "normal form", x -> forged(:reshape, [x], Float32, [4, 3])),
    ]
    x = IR.input(IR.Graph(), Float32, [4, 3])
    test_refused(() -> IR.verify([make(x)]), text)
end

@testset "the verifier looks inside a loop's body" begin
    outer, inner = IR.input(IR.Graph(), Float32, [2]), IR.input(IR.Graph(), Float32, [2])
    loop(next) = IR.results_of(IR.loop_node(
        IR.Loop(IR.Body([inner], [next]), 3, 1, 0, false),
        [outer],
    ))
    @test IR.verify(loop(IR.apply(:exp, inner))) == [outer]
    test_refused(() -> IR.verify(loop(forged(:slice, [inner], Float32, [2], [1, 1]))), "1 to 2")
    test_refused(() -> IR.verify(loop(IR.input(inner.graph, Float32, [2]))), "gives a value")
    test_refused(() -> loop(IR.slice(inner, 1, 0, 1)), "carries")
end

@testset "a pass that breaks a graph is named" begin
    roots = [IR.apply(:exp, IR.input(IR.Graph(), Float32, [4]))]
    widening(node, _) = node.op === :exp ? forged(:slice, node.args, Float32, [4], [1, 1]) : node
    narrowing(node, _) = node.op === :exp ? IR.slice(node, 1, 0, 2) : node
    test_refused(() -> IR.rewrite(widening, roots), "After the pass widening")
    test_refused(() -> IR.rewrite(narrowing, roots), "changed its type")
end

@testset "an instruction that would leave its buffer is refused" begin
    l = Engine.Lowering(4, IR.Node[], Engine.Needs(), IR.input(IR.Graph(), Bool, Int[]))
    to, from = Engine.temporary(l, Float32, [4]), Engine.temporary(l, Float32, [4])
    shifted = Engine.window(from, [1, 1], [4])
    test_refused(() -> Engine.emit_copy!(l, to, shifted, nothing), "touches bytes 4:19 of 16")
end
