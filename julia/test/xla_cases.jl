# julia --project=julia julia/test/xla_cases.jl FILE COUNT
#
# Writes programs and what the native engine makes of them, for tests/xla/test_graphs.py.
module XLACases

    # This code runs once, so compiling it would only cost time.
    Base.Experimental.@compiler_options compile = min optimize = 0 infer = false

    using HotLoop
    using HotLoop: Bridge, IR
    using Random
    using Test

    include("support/support.jl")

    hex(x) = bytes2hex(reinterpret(UInt8, flat(x)))

    "Run a step, and describe it with each port's array before and after."
    function case(name, step, state, data, hyper, steps)
        loop = compile_loop(step, state; data, hyper, threads = 1)
        ports = Bridge.describe.(loop.program.ports)
        foreach((port, x) -> port["before"] = hex(x), ports, leaves((state, data, hyper)))
        result = result_or_failure(() -> run!(loop, state; data, hyper, steps))
        foreach((port, x) -> port["after"] = hex(x), ports, leaves(state))
        failed = result isa CheckError
        if !failed
            outputs = filter(port -> !haskey(port, "before"), ports)
            foreach((port, x) -> port["after"] = hex(x), outputs, leaves(result))
        end
        return Dict(
            "name" => name,
            "stablehlo" => Bridge.xla_functions(loop.program; tf32 = false, cpu = true),
            "ports" => ports,
            "checks" => String[check.message for check in loop.program.checks],
            "steps" => steps,
            "failure" => failed ? Any[result.step - 1, result.message] : Any[],
        )
    end

    "A random loop. With an even seed, one more check stops it on its last step."
    function random_case(seed)
        loop = random_loop(seed, [1, 2, 3, 17])
        steps = plain_run(loop)[3]
        data = Any[x[:, :, :, 1:steps] for x in loop.data]
        goes_on = [isodd(seed) || t < steps for t in 1:steps]
        function step(state, (batch, allowed), hyper)
            check(allowed, "stopped")
            return loop.step(state, batch, hyper)
        end
        return case("random $seed", step, loop.state, (data, goes_on), loop.hyper, steps)
    end

    "Every operation of the table on one type, with every pair of some awkward values."
    function operations_case(T)
        awkward = T === Bool ? [false, true] : T[0, 1, -1, 2, -7, 31, typemin(T), typemax(T)]
        T <: AbstractFloat && append!(awkward, T[NaN, 0.5, -2.5, 1.0e-3])
        xs = Any[repeat(awkward; inner = length(awkward)), repeat(awkward; outer = length(awkward))]
        names = sort!([op for (op, operation) in IR.ELEMENTWISE if T in operation.types])
        function step(state, _, xs)
            results = Tuple(applied(op, xs[1:IR.ELEMENTWISE[op].arity]) for op in names)
            extremes = (; highest = maximum(xs[1]), lowest = minimum(xs[1]))
            return state, last_step(merge(NamedTuple{Tuple(names)}(results), extremes))
        end
        return case("operations $T", step, (;), (;), xs, 1)
    end

    function repeated_ids_case()
        counts = (7, HotLoop.Operations.MOST_IDS_COMPARED + 1)
        ids = Any[rand(Xoshiro(n), -40:40, n) for n in counts]
        step(state, _, ids) = state, last_step(map(first_position, ids))
        return case("repeated ids", step, (;), (;), ids, 1)
    end

    "The examples of every record of `IR.OPERATIONS`, on one type."
    function table_case(T)
        examples = [e for op in OPERATION_NAMES for e in examples_of(op) if e.type === T]
        function step(state, _, inputs)
            names = Tuple(Symbol(e.op, "_", e.number) for e in examples)
            return state, NamedTuple{names}(Tuple(map(traced_results, examples, inputs)))
        end
        return case("table $T", step, (;), (;), Any[example_inputs(e) for e in examples], 1)
    end

    "Three training steps of a recurrent network, whose gradient passes through a counted loop."
    function recurrent_case()
        rng = Xoshiro(1)
        function step(w, xs, _)
            loss, slope = value_and_gradient(v -> recurrent_loss(v, xs), w)
            return w .- 0.1 .* slope, loss
        end
        return case("recurrent", step, randn(rng, 4, 4), randn(rng, 4, 2, 20, 3), (;), 3)
    end

    function main(file, count)
        cases = Any[
            operations_case.(IR.ALL_TYPES)
            table_case.(IR.ALL_TYPES)
            repeated_ids_case()
            recurrent_case()
            random_case.(1:count)
        ]
        open(io -> Bridge.TOML.print(io, Dict("cases" => cases)), file, "w")
    end

end

XLACases.main(ARGS[1], parse(Int, ARGS[2]))
