# StableHLO text as a graph: the forms that Enzyme returns for what `print.jl` writes.
# Anything else is refused, never guessed at.

"One operation of the text. `shapes` are its arguments', at their written rank."
struct Statement
    name::String
    text::String
    args::Vector{Node}
    shapes::Vector{Shape}
    type::DataType
    dims::Shape
end

unreadable(text::AbstractString) = HotLoopError(
    "Cannot read this StableHLO: $(first(strip(text), 400))",
)

function captured(pattern::Regex, text::String)::Vector{String}
    found = match(pattern, text)
    found === nothing && throw(unreadable(text))
    return String[something(group, "") for group in found.captures]
end

integers(text::AbstractString)::Vector{Int} = Int[
    parse(Int, m.match)
    for m in eachmatch(r"-?\d+", text)
]

function parse_type(text::String)::Tuple{DataType, Shape}
    dims, element = captured(r"tensor<((?:\d+x)*)(\w+)>[^<]*$", text)
    type = findfirst(==(element), TYPE_NAMES)
    type === nothing && throw(unreadable(text))
    return type, reverse!(integers(dims))
end

"A list with one entry per axis, in column-major order."
per_axis(pattern::Regex, s::Statement)::Vector{Int} = reverse!(integers(captured(
    pattern,
    s.text,
)[1]))

"A list of axes of a value of rank `rank`, as column-major axes."
axes_of(pattern::Regex, s::Statement, rank::Int)::Vector{Int} = rank .- per_axis(pattern, s)

function parse_constant(graph::Graph, s::Statement)::Node
    text = captured(r"dense<([^>\[\"]+)>", s.text)[1]
    value = if s.type in FLOATS && startswith(text, "0x")
        reinterpret(s.type, parse(Base.uinttype(s.type), text))
    else
        parse(s.type, text)
    end
    return constant(graph, s.type, value, s.dims)
end

function parse_dot(s::Statement)::Node
    function paired(pattern::Regex)::Tuple{Vector{Int}, Vector{Int}}
        occursin(pattern, s.text) || return Int[], Int[]
        left, right = captured(pattern, s.text)
        return length(s.shapes[2]) .- reverse!(integers(right)),
            length(s.shapes[1]) .- reverse!(integers(left))
    end
    a_batch, b_batch = paired(r"batching_dims = \[(.*?)\] x \[(.*?)\]")
    a_summed, b_summed = paired(r"contracting_dims = \[(.*?)\] x \[(.*?)\]")
    a_free = setdiff(eachindex(s.shapes[2]), a_batch, a_summed)
    b_free = setdiff(eachindex(s.shapes[1]), b_batch, b_summed)
    function grouped(x::Node, groups::Vector{Vector{Int}})::Node
        dims = Int[prod(Int[size(x, axis) for axis in group]) for group in groups]
        return reshape_to(permute(x, reduce(vcat, groups)), dims)
    end
    a, b = grouped(s.args[2], [a_free, a_summed, a_batch]),
        grouped(s.args[1], [b_summed, b_free, b_batch])
    return reshape_to(matmul(a, b), s.dims)
end

function parse_broadcast(s::Statement)::Node
    targets = axes_of(r"dims = \[(.*?)\]", s, length(s.dims))
    dims = ones(Int, length(s.dims))
    dims[targets] = s.shapes[1]
    return broadcast_to(reshape_to(permute(s.args[1], sortperm(targets)), dims), s.dims)
end

function parse_reduce(s::Statement)::Node
    op = findfirst(==(captured(r"applies (\S+) across", s.text)[1]), REDUCTIONS)
    (op === nothing || s.args[2].value != neutral(op, s.type)) && throw(unreadable(s.text))
    axes = axes_of(r"dimensions = \[(.*?)\]", s, length(s.shapes[1]))
    return reshape_to(reduce_along(op, s.args[1], axes), s.dims)
end

function parse_compare(s::Statement)::Node
    direction = captured(r"compare\s+(\w+),", s.text)[1]
    direction == "GT" && return apply(:less, reverse(s.args))
    direction == "GE" && return apply(:less_equal, reverse(s.args))
    return apply(only(op for op in COMPARISONS if ELEMENTWISE[op].spelling == direction), s.args)
end

function parse_indexed(s::Statement)::Node
    table, ids = s.args[1], reshape_to(s.args[2], [length(s.args[2])])
    if s.name == "stablehlo.gather" && occursin("<$GATHER_AXES>", s.text)
        return gather(table, ids)
    elseif s.name == "stablehlo.scatter" && occursin("<$SCATTER_AXES>", s.text)
        old, new, region = captured(r"\^bb0\((%\w+): \S+, (%\w+): \S+\):\s*(.*)"s, s.text)
        startswith(region, "stablehlo.return $new ") &&
            return scatter(:scatter, table, ids, s.args[3])
        sum = match(r"^(%\w+) = stablehlo.add (%\w+), (%\w+) : \S+\s+stablehlo.return \1 ", region)
        if sum !== nothing && issetequal(sum.captures[2:3], [old, new])
            return scatter(:scatter_add, table, ids, s.args[3])
        end
    end
    throw(unreadable(s.text))
end

function parse_layout(s::Statement)::Node
    name, x, rank = s.name, s.args[1], length(s.dims)
    name == "stablehlo.reshape" && return reshape_to(x, s.dims)
    name == "stablehlo.broadcast_in_dim" && return parse_broadcast(s)
    name == "stablehlo.transpose" && return permute(x, axes_of(r"dims = \[(.*?)\]", s, rank))
    name == "stablehlo.concatenate" &&
        return concatenate(s.args, only(axes_of(r"dim = (\d+)", s, rank)))
    if name == "stablehlo.slice"
        ranges = reverse!(map(
            integers,
            split(captured(r"\[(.*?)\]", s.text)[1], ","; keepempty = false),
        ))
        return slice(
            x,
            Int[range[1] for range in ranges],
            Int[get(range, 3, 1) for range in ranges],
            s.dims,
        )
    elseif name == "stablehlo.reverse"
        for axis in axes_of(r"dims = \[(.*?)\]", s, rank)
            x = slice(x, axis, s.dims[axis] - 1, s.dims[axis], -1)
        end
        return x
    elseif name == "stablehlo.pad" && is_constant(s.args[2], 0)
        low, high = per_axis(r"low = \[(.*?)\]", s), per_axis(r"high = \[(.*?)\]", s)
        if all(>=(0), low) && all(>=(0), high)
            return pad(x, low, per_axis(r"interior = \[(.*?)\]", s) .+ 1, s.dims)
        end
    end
    throw(unreadable(s.text))
end

"Enzyme's derivative of a remainder has a sign and an absolute value, which the graph lacks."
function sign_of(x::Node)::Node
    above = select(apply(:less, constant(x.graph, x.type, 0), x), constant(x.graph, x.type, 1), x)
    return select(apply(:less, x, 0), constant(x.graph, x.type, -1), above)
end

function parse_statement(graph::Graph, s::Statement)::Node
    name = s.name
    name in ("stablehlo.constant", "chlo.constant") && return parse_constant(graph, s)
    isempty(s.args) && throw(unreadable(s.text))
    name == "stablehlo.select" && return select(s.args[1], s.args[2], s.args[3])
    name == "stablehlo.convert" && return convert_to(s.args[1], s.type)
    name == "stablehlo.sign" && return sign_of(s.args[1])
    name == "stablehlo.abs" && return apply(:multiply, s.args[1], sign_of(s.args[1]))
    name == "stablehlo.compare" && return parse_compare(s)
    name == "stablehlo.dot_general" && return parse_dot(s)
    name == "stablehlo.convolution" && return parse_convolution(s)
    name == "stablehlo.reduce" && return parse_reduce(s)
    name in ("stablehlo.gather", "stablehlo.scatter") && return parse_indexed(s)
    startswith(name, "stablehlo.dynamic_") && endswith(name, "_slice") && return parse_dynamic(s)
    for (op, scalar) in ELEMENTWISE
        scalar.spelling == name && s.type in scalar.types && return apply(op, s.args)
    end
    return parse_layout(s)
end

"A value of the text, and its shape at the rank that the text gives it."
const Written = Tuple{Node, Shape}

"The state of reading one function."
struct Reader
    graph::Graph
    "The statements that are still to be read."
    statements::Vector{String}
    values::Dict{String, Written}
end

function next_statement!(r::Reader)::String
    return isempty(r.statements) ? throw(unreadable("a block has no end")) : popfirst!(r.statements)
end

function lookup(r::Reader, name::String, text::String)::Written
    return get(() -> throw(unreadable(text)), r.values, name)
end

"A statement's result, if it has one, the name of its operation, and the rest of its first line."
const STATEMENT_HEAD = r"^\s*(?:(%\w+)(?::\d+)? = )?\"?([\w.]+)\"?([^\n]*)"

"Read statements up to a `return`, and give what it returns."
function read_block!(r::Reader)::Vector{Node}
    while true
        text = next_statement!(r)
        result, name, operands = captured(STATEMENT_HEAD, text)
        name == "stablehlo.while" && (read_while!(r, result, operands); continue)
        used = Written[lookup(r, String(m.match), text) for m in eachmatch(r"%[\w#]+", operands)]
        args, shapes = Node[x for (x, _) in used], Shape[dims for (_, dims) in used]
        name in ("return", "stablehlo.return") && return args
        type, dims = parse_type(text)
        node = parse_statement(r.graph, Statement(name, text, args, shapes, type, dims))
        array_type(node) == (type, trimmed(dims)) || throw(unreadable(text))
        r.values[result] = (node, dims)
    end
end

"Read `@main` of a module."
function parse_stablehlo(text::String)::Body
    text = replace(text, r" loc\([^()]*\)" => "")
    signature, code = captured(r"func\.func (?:private )?@main\((.*?)\)[^\n]*\{\n(.*)"s, text)
    # A statement is one line, or the lines up to the end of a region that is in parentheses.
    statements = String[m.match for m in eachmatch(r"^[^\n]*\(\{\n.*?\}\)[^\n]*|^[^\n]+"sm, code)]
    r, parameters = Reader(Graph(), statements, Dict{String, Written}()), Node[]
    for found in eachmatch(r"(%\w+): (tensor<\w+>)", signature)
        type, dims = parse_type(String(found[2]))
        push!(parameters, input(r.graph, type, dims))
        r.values[found[1]] = (parameters[end], dims)
    end
    return Body(parameters, read_block!(r))
end
