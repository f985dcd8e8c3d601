# Graphs that come from Python as text. Whatever the text, it is refused or it runs within its
# memory.

function read_graph(nodes, ports, checks = Int[])
    options = Dict{String, Any}("nodes" => join(nodes, "\n"), "ports" => join(ports, "\n"))
    return HotLoop.Bridge.graph_program(merge!(options, Dict("checks" => checks)))
end

"The program of a text, or `nothing` if it is refused. Any other error fails the test."
function read_or_refuse(nodes, ports)
    try
        return read_graph(nodes, ports)
    catch error
        error isa HotLoopError || rethrow()
        return nothing
    end
end

"The lines of nodes and of ports for an example."
function graph_text(body)
    nodes = IR.reachable([body.parameters; body.results])
    number(x) = findfirst(==(x), nodes)
    lines = map(nodes) do x
        fields = (map(number, x.args), x.dims, x.op === :input ? [] : x.attrs)
        "$(x.op) $(lowercase(string(x.type)));" * join([join(f, " ") for f in fields], ";") * ";"
    end
    port(role, x) = "$role $(number(x)) $(number(x));$(join(x.dims, " "))"
    return lines, [port.("hyper", body.parameters); port.("final", body.results)]
end

const GUARD_BYTES = 256

"Run one step with a guard zone around each port's array, and test it against the interpreter."
function test_like_the_interpreter(program, rng)
    inputs = filter(!IR.is_output, program.ports)
    arrays = Any[random_array(rng, port.node) for port in program.ports]
    given = arrays[findall(!IR.is_output, program.ports)]
    expected = IR.interpret(IR.Body([port.node for port in inputs], IR.roots(program)), given)
    guard = fill(0x5a, GUARD_BYTES)
    memory = [[guard; reinterpret(UInt8, vec(x)); guard] for x in arrays]
    plan = Engine.Plan(HotLoop.differentiate(program); threads = 1)
    addresses = [pointer(bytes) + GUARD_BYTES for bytes in memory]
    GC.@preserve memory addresses Engine.run_steps(plan, pointer(addresses), 0, 1)
    @test all(bytes -> first(bytes, GUARD_BYTES) == last(bytes, GUARD_BYTES) == guard, memory)
    @test all(zip(memory, expected)) do (bytes, e)
        actual = reinterpret(eltype(e), bytes[(GUARD_BYTES + 1):(end - GUARD_BYTES)])
        eltype(e) <: AbstractFloat || return actual == vec(e)
        return all(isapprox.(actual, vec(e); rtol = 1.0e-5, atol = 1.0e-6, nans = true))
    end
end

const AWKWARD_INTEGERS = [-1, 0, 1, 2, 3, 129, 2^31, 2^32 + 1, 2^62, typemin(Int), typemax(Int)]

"`lines`, with one word of one line changed, repeated or removed."
function corrupted(rng, lines)
    row = rand(rng, Bool) ? length(lines) : rand(rng, eachindex(lines))
    found = rand(rng, collect(eachmatch(r"-?\w+", lines[row])))
    word, number = found.match, tryparse(Int, found.match)
    choices = if number !== nothing
        [number - 1, number + 1, -number, 2number, rand(rng, AWKWARD_INTEGERS), "$word 1", ""]
    elseif Symbol(word) in IR.ROLES
        [IR.ROLES...; "weight"]
    elseif found.offset == 1
        OPERATION_NAMES
    else
        [keys(HotLoop.Bridge.ELEMENTS)...; "tuple"; "float16"; ""]
    end
    before, after = lines[row][1:(found.offset - 1)], lines[row][(found.offset + length(word)):end]
    return [lines[1:(row - 1)]; "$before$(rand(rng, choices))$after"; lines[(row + 1):end]]
end

"A loop that carries a vector through products, and adds the columns of a matrix."
const LOOP_TEXT = (
    [
        "input float32;;2 2;;",
        "input float32;;2;;",
        "input float32;;2;;",
        "input float32;;2;;",
        "matmul float32;1 3;2;;",
        "add float32;5 4;2;;",
        "loop tuple;3 2 6 4 1 5;;2 1 1;",
        "result float32;7;2 2;2;",
    ],
    ["hyper 1 1;2 2", "hyper 2 2;2", "final 8 8;2 2"],
)

@testset "a corrupt graph is refused, or runs within its memory and is right" begin
    examples = [e for op in OPERATION_NAMES for e in examples_of(op)]
    # Text can't hold a body or an array. Other types would only compile more kernels.
    filter!(examples) do e
        in_text = all(x -> x.value isa Union{Real, Nothing}, IR.reachable(e.body.results))
        return in_text && e.type in (Float32, Int64)
    end
    texts = [graph_text(e.body) for e in examples]
    append!(texts, fill(LOOP_TEXT, 12))
    @test all(text -> read_or_refuse(text...) !== nothing, texts)
    refused, ran = 0, 0
    for seed in 1:(8000EFFORT)
        rng = Xoshiro(seed)
        nodes, ports = texts[mod1(seed, end)]
        for _ in 1:rand(rng, 1:2)
            rand(rng) < 0.85 ? (nodes = corrupted(rng, nodes)) : (ports = corrupted(rng, ports))
        end
        program = read_or_refuse(nodes, ports)
        program === nothing && (refused += 1; continue)
        all_nodes = IR.reachable(IR.roots(program))
        # The engine has no product of integers, and says so.
        any(x -> length(x) > 10^4 || x.op === :matmul && !IR.is_float(x), all_nodes) && continue
        @testset let seed = seed, nodes = nodes, ports = ports
            test_like_the_interpreter(program, rng)
        end
        ran += 1
    end
    @test refused > 4000 && ran > 200
end

@testset "a window is accepted exactly if all of it is in range" for op in ("slice", "pad")
    accepted = 0
    for seed in 1:(1500EFFORT)
        rng = Xoshiro(seed)
        rank = rand(rng, 1:3)
        outer, inner = rand(rng, 3:9, rank), rand(rng, 1:3, rank)
        pick(usual) = [rand(rng, rand(rng) < 0.1 ? AWKWARD_INTEGERS : usual) for _ in 1:rank]
        starts, steps = pick(-1:5), pick([-2, -1, 0, 1, 1, 1, 2, 3])
        is_valid = all(zip(starts, steps, inner, outer)) do (start, step, count, size)
            indices = [big(start) + i * big(step) for i in 0:(count - 1)]
            in_order = op == "slice" ? allunique(indices) : issorted(indices; lt = <=)
            return in_order && all(in(0:(size - 1)), indices)
        end
        from, to = join.(op == "slice" ? (outer, inner) : (inner, outer), " ")
        attrs = join(permutedims([starts steps]), " ")
        nodes = ["input float32;;$from;;", "$op float32;1;$to;$attrs;"]
        program = read_or_refuse(nodes, ["hyper 1 1;$from", "final 2 2;$to"])
        @testset let nodes = nodes
            @test (program !== nothing) == is_valid
            program === nothing || test_like_the_interpreter(program, rng)
        end
        accepted += is_valid
    end
    @test accepted > 100
end

@testset "the error names the line and the fault: $text" for (text, nodes, ports, checks) in [
        ("node 2, `exp float32;2;3;;`: It refers to [2]", ["exp float32;2;3;;"], [], []),
        ("needs 5 fields", ["exp float32;1"], [], []),
        ("should be integers", ["exp float32;1;3.5;;"], [], []),
        ("every axis needs an element", ["input float32;;0;;"], [], []),
        ("129 axes", ["input float32;;$("1 "^129);;"], [], []),
        ("no argument `rate`", ["sgd tuple;1 1;;0;x rate"], [], []),
        ("port 2, `final 9 9;3`", [], ["final 9 9;3"], []),
        ("has size (4,)", [], ["final 1 1;4"], []),
        ("is updated with", ["input int32;;3;;"], ["state 2 1;3"], []),
        ("`input` node of its own", [], ["data 1 1;3"], []),
        ("`input` node of its own", ["exp float32;1;3;;"], ["data 2 2;3"], []),
        ("gives a value", ["input float32;;3;;"], ["final 2 2;3"], []),
        ("must be arrays", ["tuple tuple;1;;;"], ["final 2 2;"], []),
        ("don't fit its arguments", ["loop tuple;1 1;;2 1 0;"], [], []),
        ("doesn't hold 2 of", ["input float32;;3;;", "loop tuple;2 1 2;;2 0 1;"], [], []),
        ("Each placeholder", ["exp float32;1;3;;", "loop tuple;2 1 2;;2 1 0;"], [], []),
        ("needs one Bool", [], [], [1]),
        ("Invalid check", [], [], [2]),
    ]
    test_refused(text) do
        read_graph(["input float32;;3;;"; nodes], ["hyper 1 1;3"; ports], checks)
    end
end
