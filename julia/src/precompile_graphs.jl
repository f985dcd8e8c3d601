# Rehearses the programs that Python builds from primitives.

"Each optimiser with the names of its arguments, for every set of slots, and its flags."
const COMMON_STEPS = [
    ("sgd", "lr", "0"),
    ("adam", "m v lr beta1 beta2 eps weight_decay", "0 0"),
]
const OTHER_STEPS = [
    ("sgd", "lr ids", "0"),
    ("sgd", "velocity lr momentum weight_decay", "1"),
    ("sgd", "velocity lr momentum dampening", "0"),
    ("adagrad", "squares lr eps lr_decay weight_decay", ""),
    ("adagrad", "squares lr eps lr_decay ids", ""),
    ("rmsprop", "v lr alpha eps weight_decay", "0"),
    ("rmsprop", "m v lr alpha eps", "1"),
    ("rmsprop", "v velocity lr alpha eps momentum", "0"),
    ("rmsprop", "m v velocity lr alpha eps momentum", "1"),
    ("adam", "m v peak lr beta1 beta2 eps decoupled_decay", "1 0"),
    ("adam", "m v lr beta1 beta2 eps ids", "0 1"),
]

"""
Lines that follow `n` others: a backward loop that is wide enough to slice, with a product to move
before it, one to keep, and one to accumulate after it.
"""
function rehearsed_loop(type::String, n::Int)::Vector{String}
    square, stack = "64 64", "4096 2"
    return String[
        "pad $type;1;$square;0 1 0 1;",
        "pad $type;1;$stack;0 1 0 1;",
        "slice $type;$(n + 2);$stack;0 1 1 -1;",
        fill("input $type;;$square;;", 3)...,
        "matmul $type;$(n + 1) $(n + 4);$square;;",
        "matmul $type;$(n + 1) $(n + 6);$square;;",
        "add $type;$(n + 7) $(n + 8);$square;;",
        "matmul $type;$(n + 9) $(n + 6);$square;;",
        "add $type;$(n + 5) $(n + 10);$square;;",
        "loop tuple;$(join(n .+ [4, 1, 9, 5, 1, 11, 6, 3, 7], " "));;2 2 1;",
        "result $type;$(n + 12);$square;2;",
        "result $type;$(n + 12);$stack;3;",
    ]
end

"Lines that follow `n` others: layers of a convolutional network, with their gradients' kernels."
function rehearsed_layers(type::String, n::Int)::Vector{String}
    still = "1 1 1 0 1 1 1 1 0 1"
    return String[
        "pad $type;1;16 16;0 1 0 1;",
        "reshape $type;$(n + 1);16 1 1 4 1 4;;",
        "reshape $type;1;1 1 1 4;;",
        "reshape $type;$(n + 1);16 1 1 4 4;;",
        "convolution $type;$(n + 2) $(n + 3);16 1 1 1 1 4;16 1 1 0 1 $still;",
        "convolution $type;$(n + 2) $(n + 4);3 1 1 4 1 4;3 1 1 1 1 $still;",
        "window_maximum tuple;$(n + 1);;16 2 8 2 1 0 1 1 1 1 1 0 1 1 1 1 1 0;",
        "result $type;$(n + 7);8 16;1;",
        "result int64;$(n + 7);8 16;2;",
        "unpool $type;$(n + 9) $(n + 8);16 16;16;",
        "permute $type;$(n + 10);16 16;2 1;",
        "softmax $type;$(n + 11);16 16;1;",
    ]
end

"Add a step of each optimiser in `steps`, and its result, to the lines of `common_nodes`."
function push_steps!(lines::Vector{String}, type::String, steps::Vector{NTuple{3, String}})::Nothing
    for (kind, names, flags) in steps
        args = Int[
            Symbol(name) in Operations.SLOT_NAMES ? 1 : name == "ids" ? 3 : 2
            for name in split(names)
        ]
        push!(lines, "$kind tuple;1 7 2 $(join(args, " "));;$flags;x g steps $names")
        push!(lines, "result $type;$(length(lines));2 2;1;")
    end
    return nothing
end

"""
Lines with the operations of most dense networks. Node 1 is a matrix of `type`, 2 a Float64, and 3
two Int64s.
"""
function common_nodes(type::String)::Vector{String}
    lines = [
        "input $type;;2 2;;",
        "input float64;;;;",
        "input int64;;2;;",
        "constant $type;;;0;",
        "iota int64;;2;;",
        "equal bool;1 4;2 2;;",
        "select $type;6 1 4;2 2;;",
        "convert int32;6;2 2;;",
        "broadcast $type;4;2 2;;",
        "reshape $type;1;4;;",
        "permute $type;1;2 2;2 1;",
        "slice $type;1;2;0 1 1 1;",
        "pad $type;1;2 3;0 1 1 1;",
        "concatenate $type;1 7;4 2;1;",
        "gather $type;1 3;2 2;;",
        "scatter $type;1 3 7;2 2;;",
        "first_position int64;3;2;;",
        "bits int64;3;2 2;1;",
        "bits int64;3;;1;",
    ]
    type == "bool" && return lines
    append!(lines, String["$op $type;1;1 2;1;" for op in keys(IR.REDUCTIONS)])
    push!(lines, "multiply $type;1 7;2 2;;")
    push!(lines, "sum $type;$(length(lines));1 2;1;")
    startswith(type, "float") || return lines
    push!(lines, "uniform $type;18;2 2;;", "normal $type;18;2 2;;", "matmul $type;1 11;2 2;;")
    push!(lines, "matmul $type;7 1;2 2;;", "add $type;$(length(lines) + 1) 12;2 2;;")
    push_steps!(lines, type, COMMON_STEPS)
    return push!(lines, "softmax $type;1;2 2;1;", "log_softmax $type;1;2 2;1;")
end

"Lines that use every kernel on `type`."
function rehearsed_nodes(type::String)::Vector{String}
    lines = common_nodes(type)
    type == "bool" && return lines
    push!(lines, "cumsum $type;1;2 2;;", "argsort int64;1;2 2;0;", "scatter_add $type;1 3 7;2 2;;")
    push!(lines, "partial_argsort int64;1;1 2;0 0 1;", "scatter_extreme $type;10 3 12;4;1;")
    startswith(type, "float") || return lines
    push_steps!(lines, type, OTHER_STEPS)
    append!(lines, rehearsed_layers(type, length(lines)))
    return append!(lines, rehearsed_loop(type, length(lines)))
end

"Plan the graph of `nodes`, with its arrays as results."
function rehearse_graph(nodes::Vector{String})::Nothing
    ports = ["state 1 7;2 2", "hyper 2 2;", "data 3 3;2"]
    # A loop's body, which lies between its placeholders and its line, has no value outside it.
    body = findfirst(endswith(";;64 64;;"), nodes), findfirst(startswith("loop"), nodes)
    inside = body[1] === nothing ? (1:0) : (body[1]:body[2])
    arrays = filter(i -> !contains(nodes[i], "tuple") && !(i in inside), 4:length(nodes))
    # A product is fused with the bias after it only if nothing else reads it.
    filter!(i -> !(startswith(nodes[i], "matmul") && startswith(nodes[i + 1], "add")), arrays)
    append!(ports, String["final $i $i;$(split(nodes[i], ';')[3])" for i in arrays])
    push!(nodes, "equal bool;2 2;;;")
    request = """
        action = "compile"
        recipe = "graph"
        threads = 1
        options.nodes = $(repr(join(nodes, "\n")))
        options.ports = $(repr(join(ports, "\n")))
        options.checks = [$(length(nodes))]
        """
    reply = Bridge.answer(Bridge.TOML.parse(request))
    sprint(Bridge.TOML.print, reply)
    Bridge.reply_to("action = \"info\"\nforget = [$(reply["handle"])]")
    return nothing
end

rehearse_graphs()::Nothing = foreach(rehearse_graph ∘ rehearsed_nodes, keys(Bridge.ELEMENTS))
