# Graphs as StableHLO text. StableHLO is row-major, so every list of axes is written in reverse.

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
end

const PRECISION_ATTRIBUTES = Dict(
    :default => "",
    :tf32 => ", precision = [HIGH, HIGH]",
    :full => ", precision = [HIGHEST, HIGHEST]",
)

"The state of printing one function."
struct Printer
    io::IOBuffer
    options::PrintOptions
    "Objectives met so far in the module, each to be printed as a function."
    objectives::Vector{Objective}
    values::Dict{Node, Tensor}
    count::Base.RefValue{Int}
    "With `for_xla`, the tables that are scattered into."
    scattered::Set{Node}
    "With `copy_transposes`, the transposes to copy."
    copied::Set{Node}
end

function Printer(options::PrintOptions, objectives::Vector{Objective}, count::Base.RefValue{Int})
    values = Dict{Node, Tensor}()
    return Printer(IOBuffer(), options, objectives, values, count, Set{Node}(), Set{Node}())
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

"Write `text` with the signature `(args) -> result`."
function emit(p::Printer, text::String, args::Vector{Tensor}, type::DataType, dims::Shape)::Tensor
    result = fresh(p, type, dims)
    println(
        p.io,
        "  ",
        result.name,
        " = ",
        text,
        " : (",
        types_of(args),
        ") -> ",
        tensor_type(result),
    )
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

ranked(p::Printer, x::Node, rank::Int)::Tensor = reshaped(p, p.values[x], at_rank(x.dims, rank))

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

function print_elementwise(p::Printer, node::Node)::Tensor
    args = Tensor[expanded(p, arg, node.dims) for arg in node.args]
    name = node.op === :convert ?
        "stablehlo.convert" :
        node.op in (:select, :when) ? "stablehlo.select" : OPERATIONS[node.op].spelling
    text = node.op in COMPARISONS ?
        "stablehlo.compare $name, $(names_of(args))" :
        "\"$name\"($(names_of(args)))"
    return emit(p, text, args, node.type, node.dims)
end

function print_slice(p::Printer, node::Node)::Tensor
    rank = length(node.args[1].dims)
    x, dims = ranked(p, node.args[1], rank), at_rank(node.dims, rank)
    ranges = String[]
    for axis in rank:-1:1
        start, step = window_start(node, axis), window_step(node, axis)
        low, high = minmax(start, start + step * (dims[axis] - 1))
        push!(ranges, "$low:$(high + 1):$(abs(step))")
    end
    x = emit(p, "stablehlo.slice $(x.name) [$(join(ranges, ", "))]", [x], node.type, dims)
    flipped = Int[axis for axis in 1:rank if window_step(node, axis) < 0]
    isempty(flipped) && return x
    return emit(
        p,
        "stablehlo.reverse $(x.name), dims = [$(row_major(flipped, rank))]",
        node.type,
        dims,
    )
end

function print_pad(p::Printer, node::Node)::Tensor
    x, filler = ranked(p, node.args[1], length(node.dims)), scalar(p, zero(node.type))
    low, steps = node.attrs[1:2:end], node.attrs[2:2:end]
    high = node.dims .- low .- steps .* (x.dims .- 1) .- 1
    text = "stablehlo.pad $(x.name), $(filler.name), low = [$(backwards(low))], " *
        "high = [$(backwards(high))], interior = [$(backwards(steps .- 1))]"
    return emit(p, text, [x, filler], node.type, node.dims)
end

function print_matmul(p::Printer, node::Node)::Tensor
    rank = size(node, 3) == 1 ? 2 : 3
    args = Tensor[ranked(p, node.args[2], rank), ranked(p, node.args[1], rank)]
    axes = rank == 2 ?
        "contracting_dims = [1] x [0]" :
        "batching_dims = [0] x [0], contracting_dims = [2] x [1]"
    axes *= PRECISION_ATTRIBUTES[p.options.precision]
    return emit(
        p,
        "stablehlo.dot_general $(names_of(args)), $axes",
        args,
        node.type,
        at_rank(node.dims, rank),
    )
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

"Transpose a matrix by way of three axes. XLA would fold a plain transpose into the product."
function print_copied_transpose(p::Printer, node::Node)::Tensor
    depth, half = size(node, 1), size(node, 2) ÷ 2
    x = reshaped(p, p.values[node.args[1]], [half, 2, depth])
    x = emit(p, "stablehlo.transpose $(x.name), dims = [1, 2, 0]", [x], x.type, [depth, half, 2])
    return reshaped(p, x, node.dims)
end

function print_reduction(p::Printer, node::Node)::Tensor
    rank, axes = length(node.args[1].dims), reduced_axes(node)
    x, start = ranked(p, node.args[1], rank), scalar(p, neutral(node.op, node.type))
    text = "stablehlo.reduce($(x.name) init: $(start.name)) applies $(REDUCTIONS[node.op]) " *
        "across dimensions = [$(row_major(axes, rank))]"
    return emit(p, text, [x, start], node.type, deleteat!(copy(x.dims), axes))
end

const GATHER_AXES = "offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1"
const SCATTER_AXES = "update_window_dims = [1], inserted_window_dims = [0], " *
    "scatter_dims_to_operand_dims = [0], index_vector_dim = 1"

is_zeros(table::Node)::Bool = is_constant(table, 0) && !signbit(unbroadcast(table).value)::Bool

"""
A table of zeros for the scatter at `ids` alone, as `id & ~id` for the first of them. Of a constant,
XLA would fill one table and then copy it for each scatter.
"""
function own_zeros(p::Printer, table::Node, ids::Tensor)::Tensor
    id = emit(p, "stablehlo.slice $(ids.name) [0:1, 0:1]", [ids], ids.type, [1, 1])
    inverse = emit(p, "stablehlo.not $(id.name)", id.type, id.dims)
    none = emit(p, "stablehlo.and $(id.name), $(inverse.name)", id.type, id.dims)
    filler = emit(p, "stablehlo.convert $(none.name)", [none], table.type, id.dims)
    text = "stablehlo.broadcast_in_dim $(filler.name), dims = [0, 1]"
    return emit(p, text, [filler], table.type, at_rank(table.dims, 2))
end

function print_indexed(p::Printer, node::Node)::Tensor
    ids = node.args[2]
    args = Tensor[ranked(p, node.args[1], 2), reshaped(p, p.values[ids], [1, length(ids)])]
    text = if node.op === :gather
        "\"stablehlo.gather\"($(names_of(args))) <{dimension_numbers = " *
            "#stablehlo.gather<$GATHER_AXES>, slice_sizes = array<i64: 1, $(size(node, 1))>}>"
    else
        if p.options.for_xla && is_zeros(node.args[1])
            args[1] = own_zeros(p, node.args[1], args[2])
        end
        push!(args, ranked(p, node.args[3], 2))
        type = tensor_type(node.type, Int[])
        combine = node.op === :scatter ?
            "stablehlo.return %new" :
            "%sum = stablehlo.add %old, %new : $type\n    stablehlo.return %sum"
        "\"stablehlo.scatter\"($(names_of(args))) <{scatter_dimension_numbers = " *
            "#stablehlo.scatter<$SCATTER_AXES>}> ({\n  ^bb0(%old: $type, %new: $type):\n" *
            "    $combine : $type\n  })"
    end
    result = emit(p, text, args, node.type, at_rank(node.dims, 2))
    (node.op === :gather && node.args[1] in p.scattered) || return result
    # For a GPU, XLA would fuse this read into another table's scatter, and then copy this table on
    # every step to keep what it read.
    return emit(p, "stablehlo.optimization_barrier $(result.name)", result.type, result.dims)
end

function print_gradient(p::Printer, node::Node)::Tensor
    objective = node.value::Objective
    push!(p.objectives, objective)
    args = Tensor[ranked(p, arg, length(arg.dims)) for arg in node.args]
    activity = String[
        "#enzyme.activity<enzyme_$(i <= objective.active ? "active" : "const")>"
        for i in eachindex(args)
    ]
    push!(args, scalar(p, one(objective.body.results[1].type)))
    call = fresh(p, node.type, Int[])
    println(
        p.io,
        "  $(call.name):$(objective.active) = \"enzyme.autodiff\"($(names_of(args))) ",
        "<{fn = @objective$(length(p.objectives)), activity = [$(join(activity, ", "))], ",
        "ret_activity = [#enzyme.activity<enzyme_activenoneed>]}> : ",
        "($(types_of(args))) -> ($(types_of(args[1:objective.active])))",
    )
    return call
end

function print_node(p::Printer, node::Node)::Tensor
    op, type, dims = node.op, node.type, node.dims
    (haskey(OPERATIONS, op) || op in (:select, :when, :convert)) &&
        return print_elementwise(p, node)
    haskey(REDUCTIONS, op) && return print_reduction(p, node)
    op in (:gather, :scatter, :scatter_add) && return print_indexed(p, node)
    op in (:reshape, :variable, :stop) && return p.values[node.args[1]]
    op === :constant && return scalar(p, node.value)
    op === :iota && return emit(p, "stablehlo.iota dim = 0", type, [length(node)])
    op === :broadcast && return expanded(p, node.args[1], dims)
    op === :slice && return print_slice(p, node)
    op === :pad && return print_pad(p, node)
    op === :matmul && return print_matmul(p, node)
    op === :first_position && return print_first_position(p, node)
    op === :argsort && return print_argsort(p, node)
    op === :gradient && return print_gradient(p, node)
    op === :result &&
        return Tensor("$(p.values[node.args[1]].name)#$(node.attrs[1] - 1)", type, dims)
    node in p.copied && return print_copied_transpose(p, node)
    if op === :array
        elements = join((literal(x) for x in node.value), ", ")
        return emit(p, "stablehlo.constant dense<[$elements]>", type, [length(node)])
    elseif op === :permute
        rank = max(length(node.attrs), length(dims))
        x, order = ranked(p, node.args[1], rank), Int[node.attrs; (length(node.attrs) + 1):rank]
        text = "stablehlo.transpose $(x.name), dims = [$(row_major(order, rank))]"
        return emit(p, text, [x], type, at_rank(dims, rank))
    elseif op === :concatenate
        parts = Tensor[ranked(p, arg, length(dims)) for arg in node.args]
        text = "stablehlo.concatenate $(names_of(parts)), dim = $(length(dims) - node.attrs[1])"
        return emit(p, text, parts, type, dims)
    end
    throw(HotLoopError("`$op` has no StableHLO form."))
end

"Up to this many ids, comparing every two is quicker than sorting them."
const MOST_IDS_COMPARED = 256

"Spell out the operations that StableHLO lacks."
function portable(node::Node, ::Dict{Node, Int})::Node
    if node.op === :mix
        z = apply(:add, node.args[1], apply(:multiply, apply(:add, node.args[2], 1), GOLDEN))
        for (shift, factor) in ((30, MIX_FIRST), (27, MIX_SECOND), (31, 1))
            z = apply(:multiply, apply(:xor, z, apply(:shift_right, z, shift)), factor)
        end
        return z
    elseif node.op === :first_position && length(node) <= MOST_IDS_COMPARED
        ids, n = node.args[1], length(node)
        same = apply(:equal, ids, reshape_to(ids, [1, n]))
        places = select(same, iota(node.graph, [1, n]), constant(node.graph, Int64, n))
        return reduce_along(:minimum, places, [2])
    elseif haskey(SCANS, node.op)
        return scan_by_doubling(node)
    end
    return node
end

function print_function(p::Printer, head::String, body::Body, shapes::Vector{Shape})::String
    parameters = Tensor[fresh(p, x.type, dims) for (x, dims) in zip(body.parameters, shapes)]
    merge!(p.values, Dict{Node, Tensor}(zip(body.parameters, parameters)))
    values = rewrite(portable, body.results)
    p.options.copy_transposes && union!(p.copied, transposes_to_copy(reachable(values)))
    p.options.for_xla ? print_with_branches(p, values) : print_nodes(p, reachable(values))
    result_shapes = shapes[(length(parameters) + 1):end]
    results = Tensor[reshaped(p, p.values[x], dims) for (x, dims) in zip(values, result_shapes)]
    signature = join(String["$(x.name): $(tensor_type(x))" for x in parameters], ", ")
    ending = isempty(results) ? "" : " $(names_of(results)) : $(types_of(results))"
    return "func.func $head($signature) -> ($(types_of(results))) {\n$(String(take!(p.io)))  return$ending\n}\n"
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
