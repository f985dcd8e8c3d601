# Planning of long programs, which pass the limits that keep its time linear.

"Each step reuses the blocks of the one before, and the results fill one array in many slices."
function chain_case(count)
    function step(x, _, _)
        history = Any[]
        for i in 1:count
            x = reverse(x; dims = 1 + i % 2) .+ 1
            push!(history, x[1:2, :])
        end
        return x, reduce(vcat, history)
    end
    return step, whole(Xoshiro(1), Float32, 64, 256)
end

"Many states whose updates are all ready at once."
function wide_case(count)
    step(xs, _, _) = map(x -> reverse(x; dims = 2) .+ sum(x; dims = 1), xs), nothing
    return step, Any[whole(Xoshiro(i), Float32, 8, 64) for i in 1:count]
end

"A table that is read many times, and then updated in place by a chain of scatters."
function scatter_case(count)
    function step(table, _, _)
        ids = [[1 + i % 7, 1 + i % 5] for i in 1:count]
        columns = [table[:, pair] .+ 1 for pair in ids]
        return foldl((t, i) -> scatter_add(t, ids[i], columns[i]), 1:count; init = table), nothing
    end
    return step, whole(Xoshiro(2), Float64, 512, 9)
end

"The parts of a case on two lanes, with the dependencies that they have after sharing the arena."
function planned_parts((step, state))
    program = compile_loop(step, state; threads = 1).program
    code = Engine.compile_step(program, Engine.native_width())
    parts = Engine.best_schedule(code.instructions, 2)
    Engine.lay_out_arena!(parts, code.pinned)
    return Engine.find_inputs!(parts)
end

"Whether two parts touch the same bytes, and at least one writes them."
function conflict(p, q)
    return any(Iterators.product(p.instruction.accesses, q.instruction.accesses)) do (a, b)
        x, y = Engine.buffer_of(a.view), Engine.buffer_of(b.view)
        (a.writes || b.writes) && (x.slot, x.offset) == (y.slot, y.offset) || return false
        return !isdisjoint(Engine.footprint(a, p.from, p.to), Engine.footprint(b, q.from, q.to))
    end
end

@testset "$case" for case in (chain_case, wide_case, scatter_case)
    @testset "gives what ordinary arrays give, on $threads threads" for threads in (1, 2, 4)
        step, state = case(Engine.MOST_CANDIDATES + 12)
        middle, _ = step(state, nothing, nothing)
        expected, output = step(middle, nothing, nothing)
        outputs = run!(compile_loop(step, state; threads), state; steps = 2)
        @test same_values(state, expected)
        output === nothing || @test outputs[:, :, 2] == output
    end

    @testset "orders every two parts that conflict" begin
        parts, before = planned_parts(case(Engine.MOST_WRITERS + 20)), Dict()
        for part in parts
            inputs = collect(keys(part.inputs))
            before[part] = union!(Set(inputs), (before[input] for input in inputs)...)
        end
        unordered = count(Iterators.product(eachindex(parts), eachindex(parts))) do (i, j)
            p, q = parts[i], parts[j]
            return i < j && p.instruction !== q.instruction && !(p in before[q]) && conflict(p, q)
        end
        @test unordered == 0
    end

    @testset "has dependencies in proportion to its length" begin
        parts = planned_parts(case(1000))
        @test sum(part -> length(part.inputs), parts) < 4 * length(parts)
    end
end

@testset "overlaps are those found pair by pair" begin
    rng = Xoshiro(5)
    start = Float64.(rand(rng, 0:60, 50))
    finish = start .+ rand(rng, 1:20, 50)
    shared(a, b) = a == b ? 0.0 : max(0, min(finish[a], finish[b]) - max(start[a], start[b]))
    @test Engine.overlaps(start, finish) == [sum(b -> shared(a, b), 1:50) for a in 1:50]
end

@testset "a heap gives its entries in order of their keys" begin
    heap, keys = Engine.Heap(), Float64.(rand(Xoshiro(6), 1:30, 100))
    foreach(i -> Engine.heap_push!(heap, keys[i], i), eachindex(keys))
    @test [Engine.heap_pop!(heap) for _ in keys] == sortperm(keys)
end
