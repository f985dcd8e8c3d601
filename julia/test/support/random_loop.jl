"A random step. Inputs become states, data or settings, and states take any value of their size."
function random_loop(seed, sizes)
    kinds = Any[EXACT; add_branch!; add_branch!; seed % 3 == 0 ? [add_check!, add_check!] : []]
    g = RandomGraph(seed, Float64, sizes, kinds, 1 + seed % 13)
    states = filter(
        i -> i == 1 || rand(g.rng) < (length(g.values[i]) == 1 ? 0.2 : 0.7),
        inputs_of(g),
    )
    updates = map(states) do i
        dims = dims_of(g, i)
        new = rand(g.rng, findall(x -> size(x) == dims, g.values))
        for _ in 1:rand(g.rng, 0:2)
            new = rand(
                g.rng,
                Any[
                    () -> step!(branch, g, number!(g), new, i),
                    () -> step!(branch, g, number!(g), i, new),
                    () -> step!((a, b) -> a .+ b, g, new, operand!(g, dims)),
                    () -> step!(a -> a[end:-1:1, 1:1:end, 1:1:end], g, new),
                    () -> add_scatter_add!(g, new),
                ],
            )()
        end
        new
    end
    others = setdiff(inputs_of(g), states)
    data = filter(_ -> rand(g.rng) < 0.8, others)
    hyper, outputs = setdiff(others, data), outputs_of(g)
    order, finals = sortperm([states; data; hyper]), rand(g.rng, Bool, length(outputs))
    function step(state, batch, settings; watch = identity)
        values = evaluate(g, Any[state; batch; settings][order], [updates; outputs]; watch)
        new = splice!(values, eachindex(updates))
        return new, (values[.!finals], last_step(values[finals]))
    end
    return (;
        step,
        state = deepcopy(g.values[states]),
        data = Any[whole(g.rng, Float64, dims_of(g, i)..., 6) for i in data],
        hyper = deepcopy(g.values[hyper]),
    )
end

"Run on ordinary arrays, up to a failed check or for as long as the arithmetic stays exact."
function plain_run(case)
    state, history, exact = case.state, Any[], true
    watch(x) = (exact &= maximum(abs, x) < 2^16; x)
    for t in 1:6
        batch = Any[x[:, :, :, t] for x in case.data]
        result = result_or_failure(() -> case.step(state, batch, case.hyper; watch))
        exact || t == 1 || break
        result isa CheckError && return state, CheckError(result.message, t), t
        state = result[1]
        push!(history, result[2])
    end
    stacked = Any[stack([step[1][i] for step in history]) for i in eachindex(history[1][1])]
    return state, (stacked, history[end][2]), length(history)
end
