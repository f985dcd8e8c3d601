# Runs each stage once while the package is precompiled, so that a first call compiles no Julia.
#
# `WORKLOADS` lists what is run. A first start of `hotloop.fuse` can't wait for all of it, so Python
# compiles only `rehearse_engine` and `rehearse_planner`, side by side, into images of their own
# (`hotloop/_toolchain/_depot.py`). Whatever is added to those two delays that start.

"Code that is compiled for other processors needs the kernels of AVX2 and of AVX-512."
function rehearsed_widths()::Vector{Int}
    portable = Sys.ARCH === :x86_64 && !(get(ENV, "JULIA_CPU_TARGET", "") in ("", "native"))
    return portable ? union([Engine.native_width()], [8, 16]) : [Engine.native_width()]
end

"""
Take a program through every stage but Enzyme, which may not be installed yet. Each gradient is
replaced by a value of its size, so the plan computes nonsense, and is thrown away. Planning
compiles the kernels; running them would compile them a second time.
"""
function rehearse(recorded::Program)::Nothing
    roots = IR.rewrite(IR.roots(recorded)) do node, _
        if node.op === :gradient
            cache_path(enzyme_request(node.value))
            IR.inline(IR.parse_stablehlo(IR.stablehlo(node.value.body)), node.args)
        end
        is_derived = node.op === :result && node.args[1].op === :gradient
        return is_derived ? node.args[1].args[node.attrs[1]] : node
    end
    program = differentiate(IR.with_roots(recorded, roots))
    reply = Bridge.load(program, 1)
    sprint(Bridge.TOML.print, reply)
    sprint(Bridge.TOML.print, Bridge.xla_functions(program; tf32 = false, cpu = true))
    for width in rehearsed_widths()
        Engine.write_loops(Engine.Plan(program; threads = 2, width), Set{String}())
    end
    Bridge.reply_to("action = \"info\"\nforget = [$(reply["handle"])]")
    return nothing
end

const REHEARSED = """
    dtype = "float32"
    size = 32
    dim = 4
    centers = 9
    contexts = 9
    neighbours = 42
    draws = 22
    sparse = false
    optimizer = "sgd"
    obs_dim = 3
    action_dim = 2
    actor_hidden = [64, 64]
    critic_hidden = [64, 64]
    n_critics = 2
    activation = "relu"
    dropout = 0.0
    layer_norm = false
    batch_size = 100
    capacity = 9
    n_steps = 1
    normalises = false
    given_indices = false
    given_noise = false
    deterministic = false
    nodes = "input float32;;2;;"
    ports = "state 1 1;2"
    checks = []
    """

function rehearse_models()::Nothing
    variant = Dict("sparse" => true, "optimizer" => "adam", "deterministic" => true, "n_steps" => 2)
    for changes in (Dict(), variant), recipe in values(Bridge.RECIPES)
        rehearse(recipe(merge!(Bridge.TOML.parse(REHEARSED), changes)))
    end
    # JSON's numbers are Float64, so that is what a service's first gradient is in.
    doubles = merge!(Bridge.TOML.parse(REHEARSED), Dict("dtype" => "float64"))
    rehearse(Bridge.embedding_grad_program(doubles))
    x = ones(Float32, 2, 2)
    compile(x -> permutedims(x * x .+ x * x'), x)(x)
    return nothing
end

function rehearse_enzyme()::Nothing
    mktempdir() do folder
        write_entry(joinpath(folder, "entry.mlir"), "text")
        read_entry(joinpath(folder, "entry.mlir"))
        trim_entries(folder, 0)
    end
    Sys.which("cat") === nothing || run_enzyme(["text"], `cat`)
    precompile(parse, (Type{Float32}, String))
    precompile(enzyme_command, ())
    precompile(derive, (Vector{IR.Objective},))
    return nothing
end

"The C functions, and what `request` calls [`apart`](@ref)."
function rehearse_interface()::Nothing
    precompile(Bridge.train_piece, (Ptr{Bridge.Trainer}, Ptr{Corpus.Piece}))
    precompile(Bridge.scan_words, (Ptr{Int32}, Ptr{Corpus.Lexicon}, Ptr{UInt8}, Int, Int))
    precompile(Bridge.print_rows, (Ptr{UInt8}, Ptr{Float32}, Int, Int))
    precompile(Corpus.fill_buckets!, (Ptr{Corpus.Bucket}, Ptr{Float64}, Int))
    precompile(Bridge.exports, ())
    precompile(Bridge.profile, (Engine.Plan, Ptr{Ptr{UInt8}}, Int))
    precompile(load_reactant, ())
    precompile(reactant_plan, (Program, Any))
    return nothing
end

"What runs a step, with the kernels of most networks on Float32. Nothing here is executed."
function rehearse_engine()::Nothing
    width = Engine.native_width()
    kernels = DataType[
        Engine.common_kernels(width)...,
        Engine.Transpose{Int32, width},
        Engine.Copy{Int64, width},
        Engine.Gather{Int32, width},
        Engine.Scatter{Float32, width, true},
        Engine.Verdict,
    ]
    Engine.compile_kernels(kernels, width)
    precompile(Bridge.run, (Ptr{Int},))
    # The search for a schedule is the one part of planning that needs optimised code.
    precompile(Engine.best_schedule, (Vector{Engine.Instruction}, Int))
    precompile(Engine.compile_loops!, (Engine.Plan,))
    precompile(Engine.work_forever, (Ptr{Cvoid},))
    return nothing
end

function rehearse_planner()::Nothing
    precompile(Bridge.request, (Cstring,))
    rehearse_graph(common_nodes("float32"))
    return nothing
end

"Everything that the package is precompiled with. A workload is a function without arguments."
const WORKLOADS = Function[
    rehearse_engine,
    rehearse_planner,
    rehearse_graphs,
    rehearse_models,
    rehearse_tracing,
    rehearse_enzyme,
    rehearse_interface,
]

"Python sets the variable, and shows the latest line while it waits."
function report(activity::String)::Nothing
    haskey(ENV, "HOTLOOP_PROGRESS") || return nothing
    println(stderr, activity)
    return flush(stderr)
end

"Run workloads while a package is precompiled, so that it keeps all the code that they reach."
function run_workloads(workloads::Function...)::Nothing
    # Without the tags, Base's methods that the rehearsal reaches by dynamic dispatch are not kept.
    @static VERSION >= v"1.12" && ccall(:jl_tag_newly_inferred_enable, Cvoid, ())
    for workload in workloads
        report("compiling the " * replace(String(nameof(workload)), "rehearse_" => ""))
        Base.invokelatest(workload)
    end
    report("writing machine code")
    @static VERSION >= v"1.12" && ccall(:jl_tag_newly_inferred_disable, Cvoid, ())
    return nothing
end

function rehearse_if_precompiling(workloads::Vector{Function} = WORKLOADS)::Nothing
    ccall(:jl_generating_output, Cint, ()) == 1 || return nothing
    get(ENV, "HOTLOOP_PRECOMPILE", "1") == "0" || run_workloads(workloads...)
    return nothing
end

rehearse_if_precompiling()
