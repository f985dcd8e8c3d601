# What a Julia user's first `gradient` and `compile` run: the tracer, and re-rolling of each kind.

pair_loss(w, c, y) = softplus(Tracer.LinearAlgebra.dot(w, c)) - y * log(sigmoid(sum(w .* c))) / 2

"Losses that are written one example at a time, or one step at a time."
function rehearsed_losses(W, C, ids, labels)
    pairs = zip(ids, reverse(ids), labels)
    total = Tracer.Statistics.mean(pair_loss(W[i, :], C[j, :], y) for (i, j, y) in pairs)
    total -= sum(map((i, y) -> pair_loss(view(W, i, :), ones(eltype(labels), 2), y), ids, labels))
    total += sum(pair_loss.(eachrow(W)[ids], eachrow(reshape(vec(C)[1:40], 20, 2))[ids], labels))
    u = W[1, :]
    for _ in 1:40
        u = u .+ 0.5 .* [u[1] * (C[1, 1] - u[2]), max(exp(-u[1]), abs(u[2])^2)]
    end
    _, path = scan((v, x) -> (tanh.(C[1:2, :] * v .+ x), v), u, W')
    return total + Tracer.Statistics.mean(abs2, path) + maximum(reduce(hcat, [u, u]))
end

function rehearse_tracing()::Nothing
    for (T, Label) in ((Float32, Float32), (Float64, Bool))
        tables, data = (ones(T, 90, 2), ones(T, 90, 2)),
            (Int[mod1(i^2, 19) for i in 1:20], rand(Label, 20))
        args = Tracer.Arguments(tables)
        captured(W, C) = rehearsed_losses(W, C, data...)
        recorded, _ = record_eagerly(captured, args, Tracer.variables_of(args))
        IR.fingerprint(first(IR.without_arrays(recorded)))
        rehearse(recorded)
        passed((W, C), data) = gradient(p -> rehearsed_losses(p.W, p.C, data...), (; W, C))
        rehearse(first(Tracer.record(
            Stateless(passed),
            (;),
            (;),
            Tracer.Arguments((tables, data)),
        )))
        # A gradient that is zero needs no Enzyme, and takes the whole way to its result.
        for x in (tables[1], vec(tables[1]), tables, (; W = tables[1]))
            gradient(_ -> sum(Tracer.as_traced(tables[2])), x)
            same = compile(identity, x)
            same(x; into = same(x))
        end
    end
    reply = Bridge.TOML.parse(Bridge.reply_to(
        """
        action = "compile_loss"
        loss = $(length(push!(Bridge.LOSSES, (x, ids) -> sum(x[ids, :]))))
        names = ["78", "79"]
        dtypes = ["float32", "int64"]
        shapes = [[3, 2], [2]]
        fixed = []
        wrt = []
        """,
    ))
    Bridge.reply_to("action = \"info\"\nforget = [$(reply["handle"])]")
    empty!(Bridge.LOSSES)
    empty!(RECENT_PLANS)
    precompile(Bridge.define_loss, (Bridge.Options,))
    return nothing
end
