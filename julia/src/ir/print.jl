# Graphs as StableHLO text. StableHLO is row-major, so every list of axes is written in reverse.
# This file prints functions and modules. Each operation prints itself, by its record's `stablehlo`.

const TYPE_NAMES = Dict{DataType, String}(
    Bool => "i1",
    Int32 => "i32",
    Int64 => "i64",
    Float32 => "f32",
    Float64 => "f64",
)

"A value in the text, at a definite rank."
struct Tensor
    name::String
    type::DataType
    dims::Shape
end

"""
How a graph is printed. The defaults give the plain form, which Enzyme takes and `parse_stablehlo`
reads back.
"""
Base.@kwdef struct PrintOptions
    "The name of the module's first function. Any but `main` is private, for a caller to be added."
    entry::String = "main"
    "The precision of matrix products: `:full`, `:tf32`, or `:default`, which is TF32 on a GPU."
    precision::Symbol = :default
    """
    Whether the first function is for XLA to run. Then a costly `when` becomes a branch, and gathers
    and scatters take the forms that let XLA update a table in place.
    """
    for_xla::Bool = false
    "Whether to copy a product's transposed left factor, which gets it XLA's faster CPU kernel."
    copy_transposes::Bool = false
    "Whether a new state's users read it as it is stored, which saves XLA's CPU back end copies."
    read_stored::Bool = false
    "Whether to make one operation of those that twin networks do, which saves a GPU kernels."
    batch_twins::Bool = false
end

const PRECISION_ATTRIBUTES = Dict(
    :default => "",
    :tf32 => ", precision = [HIGH, HIGH]",
    :full => ", precision = [HIGHEST, HIGHEST]",
)

"The same, as a convolution spells them."
const PRECISION_CONFIGS = Dict(
    key => replace(
        text,
        "precision" => "precision_config",
        r"HIGH\w*" => s"#stablehlo<precision \0>",
    )
    for (key, text) in PRECISION_ATTRIBUTES
)

"The state of printing one function."
struct Printer
    io::IOBuffer
    options::PrintOptions
    "Objectives met so far in the module, each to be printed as a function."
    objectives::Vector{Objective}
    values::Dict{Node, Tensor}
    "The results of each node that has several."
    tuples::Dict{Node, Vector{Tensor}}
    count::Base.RefValue{Int}
    "With `for_xla`, the tables that are scattered into."
    scattered::Set{Node}
    "With `copy_transposes`, the transposes to copy."
    copied::Set{Node}
end

function Printer(options::PrintOptions, objectives::Vector{Objective}, count::Base.RefValue{Int})
    values, tuples = Dict{Node, Tensor}(), Dict{Node, Vector{Tensor}}()
    return Printer(IOBuffer(), options, objectives, values, tuples, count, Set{Node}(), Set{Node}())
end

tensor_type(type::DataType, dims::Shape)::String = string(
    "tensor<",
    join(String["$(n)x" for n in reverse(dims)]),
    TYPE_NAMES[type],
    ">",
)
tensor_type(x::Tensor)::String = tensor_type(x.type, x.dims)
names_of(xs::Vector{Tensor})::String = join(String[x.name for x in xs], ", ")
types_of(xs::Vector{Tensor})::String = join(String[tensor_type(x) for x in xs], ", ")
backwards(values::Vector{Int})::String = join(reverse(values), ", ")
row_major(axes::Vector{Int}, rank::Int)::String = backwards(rank .- axes)

fresh(p::Printer, type::DataType, dims::Shape)::Tensor = Tensor("%v$(p.count[] += 1)", type, dims)

"The results of the statement `name`, which have the types of `like`."
function numbered_results(name::String, like::Vector{Tensor})::Vector{Tensor}
    return Tensor[Tensor("$name#$(i - 1)", x.type, x.dims) for (i, x) in enumerate(like)]
end

"Write `text` with the signature `(args) -> result`."
function emit(p::Printer, text::String, args::Vector{Tensor}, type::DataType, dims::Shape)::Tensor
    result = fresh(p, type, dims)
    println(p.io, "  $(result.name) = $text : ($(types_of(args))) -> $(tensor_type(result))")
    return result
end

"Write an operation whose one type stands for its arguments and its result."
function emit(p::Printer, text::String, type::DataType, dims::Shape)::Tensor
    result = fresh(p, type, dims)
    println(p.io, "  ", result.name, " = ", text, " : ", tensor_type(result))
    return result
end

function reshaped(p::Printer, x::Tensor, dims::Shape)::Tensor
    return x.dims == dims ? x : emit(p, "stablehlo.reshape $(x.name)", [x], x.type, dims)
end

"The value of `x`, with axes of size 1 added up to `rank`."
ranked(p::Printer, x::Node, rank::Int)::Tensor = reshaped(p, p.values[x], at_rank(x.dims, rank))

"The value of `x`, broadcast to `dims`."
function expanded(p::Printer, x::Node, dims::Shape)::Tensor
    x.dims == dims && return ranked(p, x, length(dims))
    kept = findall(>(1), x.dims)
    small = reshaped(p, p.values[x], x.dims[kept])
    text = "stablehlo.broadcast_in_dim $(small.name), dims = [$(row_major(kept, length(dims)))]"
    return emit(p, text, [small], x.type, dims)
end

literal(x::Integer)::String = string(x)
literal(x::AbstractFloat)::String = repr(reinterpret(Base.uinttype(typeof(x)), x))

function scalar(p::Printer, @nospecialize(value::Real))::Tensor
    return emit(p, "stablehlo.constant dense<$(literal(value))>", typeof(value), Int[])
end

"With fewer rows than this, copying a transposed factor costs more than the faster kernel saves."
const FEWEST_ROWS_COPIED = 32

"The transposed matrices among `nodes` that are a product's left factor in row-major order."
function transposes_to_copy(nodes::Vector{Node})::Vector{Node}
    factors = Node[node.args[2] for node in nodes if node.op === :matmul && size(node, 3) == 1]
    return filter!(factors) do x
        is_transpose = x.op === :permute && x.attrs == [2, 1]
        return is_transpose && is_float(x) && iseven(size(x, 2)) && size(x, 2) >= FEWEST_ROWS_COPIED
    end
end

const GATHER_AXES = "offset_dims = [1], collapsed_slice_dims = [0], " *
    "start_index_map = [0], index_vector_dim = 1"
const SCATTER_AXES = "update_window_dims = [1], inserted_window_dims = [0], " *
    "scatter_dims_to_operand_dims = [0], index_vector_dim = 1"

"Print `nodes`, which come arguments first."
function print_nodes(p::Printer, nodes::Vector{Node})::Nothing
    for node in nodes
        node.op === :input && continue
        stablehlo = operation(node).stablehlo
        @require node stablehlo !== nothing "has no StableHLO form"
        printed = stablehlo(p, node)
        is_tuple(node) ? (p.tuples[node] = printed) : (p.values[node] = printed)
    end
    return nothing
end

function has_stablehlo(node::Node)::Bool
    (; stablehlo, prints) = operation(node)
    return stablehlo !== nothing && prints(node)
end

"Print the operations of a function or a region, and return its results at the given `shapes`."
function print_body(
    p::Printer,
    body::Body,
    parameters::Vector{Tensor},
    shapes::Vector{Shape},
)::Vector{Tensor}
    merge!(p.values, Dict{Node, Tensor}(zip(body.parameters, parameters)))
    values = decompose(has_stablehlo, body.results)
    p.options.copy_transposes && union!(p.copied, transposes_to_copy(reachable(values)))
    p.options.for_xla ? print_with_branches(p, values) : print_nodes(p, reachable(values))
    return Tensor[reshaped(p, p.values[x], dims) for (x, dims) in zip(values, shapes)]
end

function print_function(p::Printer, head::String, body::Body, shapes::Vector{Shape})::String
    parameters = Tensor[fresh(p, x.type, dims) for (x, dims) in zip(body.parameters, shapes)]
    results = print_body(p, body, parameters, shapes[(length(parameters) + 1):end])
    signature = join(String["$(x.name): $(tensor_type(x))" for x in parameters], ", ")
    ending = isempty(results) ? "" : " $(names_of(results)) : $(types_of(results))"
    code = String(take!(p.io))
    return "func.func $head($signature) -> ($(types_of(results))) {\n$code  return$ending\n}\n"
end

own_shapes(body::Body)::Vector{Shape} = Shape[x.dims for x in Node[body.parameters; body.results]]

"""
A module whose first function is `body`, followed by the objectives of its gradients. `shapes` gives
the rank of each parameter, then of each result.
"""
function stablehlo(
    body::Body,
    shapes::Vector{Shape} = own_shapes(body),
    options::PrintOptions = PrintOptions(),
)::String
    objectives, count = Objective[], Ref(0)
    head = options.entry == "main" ? "@main" : "private @$(options.entry)"
    functions = [print_function(Printer(options, objectives, count), head, body, shapes)]
    # Enzyme differentiates the objectives, so they get none of the forms that are meant for XLA.
    plain = PrintOptions(; options.precision)
    while length(functions) <= length(objectives)
        inner, p = objectives[length(functions)].body, Printer(plain, objectives, count)
        head = "private @objective$(length(functions))"
        push!(functions, print_function(p, head, inner, own_shapes(inner)))
    end
    return join(functions)
end

"""
One step as a StableHLO module. `@main` takes the input ports, in order. It returns the new states
and the outputs, in the order of their ports, and then each check's flag.
"""
function stablehlo(program::Program, options::PrintOptions = PrintOptions())::String
    inputs = filter(!is_output, program.ports)
    written = filter(port -> is_output(port) || port.role === :state, program.ports)
    results = Node[
        Node[port.update for port in written]
        Node[check.flag for check in program.checks]
    ]
    shapes = Shape[port.dims for port in Port[inputs; written]]
    append!(shapes, Shape[Int[] for _ in program.checks])
    return stablehlo(Body(Node[port.node for port in inputs], results), shapes, options)
end
