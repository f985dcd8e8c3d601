# Programs that Python builds, in `hotloop/_fuse/graph`. Nothing in the text is trusted: each line
# is checked by its operation's record before it is built, and the whole program is verified.
#
# `nodes` has a line `op type;args;dims;attrs;names` for each node, and `ports` a line
# `role node update;dims` for each port. `checks` lists nodes. Nodes count from 1, and axes are
# column-major. A node with several results has the type `tuple`. Ports and checks are named by
# their numbers, so no text of a user's comes here.
#
# A loop's body is written among the other nodes, on `input`s that no port has. The attributes of a
# `loop` line are its count, and how many carried values and sequences it has. Its arguments are a
# placeholder, a first value and a next value for each carried value, then a placeholder and a
# matrix for each sequence, and then the outputs. A `call` line is a loaded program, whose handle is
# its first attribute (`losses.jl`).

const ELEMENTS = Dict{String, DataType}(
    lowercase(string(type)) => type
    for type in IR.ELEMENT_TYPES
)

function integers(text::AbstractString)::Vector{Int}
    numbers = Union{Int, Nothing}[tryparse(Int, word) for word in split(text)]
    nothing in numbers && throw(HotLoopError("`$text` should be integers."))
    return numbers
end

"The fields of a line: `count` between semicolons, of which the first is split into `words` words."
function fields_of(line::AbstractString, count::Int, words::Int)::Vector{SubString{String}}
    fields = split(line, ';')
    head = split(fields[1])
    if length(fields) != count || length(head) != words
        throw(HotLoopError("A line needs $count fields, with $words words in the first."))
    end
    return SubString{String}[head; fields[2:end]]
end

"The nodes with the given numbers."
function numbered(nodes::Vector{IR.Node}, numbers::Vector{Int})::Vector{IR.Node}
    all(in(eachindex(nodes)), numbers) && return nodes[numbers]
    throw(HotLoopError("It refers to $numbers, but only $(length(nodes)) nodes come before it."))
end

"The attributes that stand for the names of an operation's arguments."
function name_attributes(op::Symbol, names::AbstractString)::Vector{Int}
    known = IR.operation(op).names
    return map(split(names)) do name
        position = findfirst(==(Symbol(name)), known)
        position === nothing ? throw(HotLoopError("`$op` has no argument `$name`.")) : position
    end
end

"The results of a `loop` line, as one node."
function read_loop(args::Vector{IR.Node}, attrs::Vector{Int})::IR.Node
    fits = length(attrs) == 3 && attrs[1] >= 1 && all(in(0:length(args)), attrs[2:3])
    fits = fits && 3attrs[2] + 2attrs[3] <= length(args) && !any(IR.is_tuple, args)
    fits || throw(HotLoopError("A loop's attributes, $attrs, don't fit its arguments."))
    count, states, stop = attrs[1], 3attrs[2], 3attrs[2] + 2attrs[3]
    carried = IR.Carried[IR.Carried(args[i], args[i + 1], args[i + 2]) for i in 1:3:states]
    sequences = Pair{IR.Node, IR.Node}[args[i] => args[i + 1] for i in (states + 1):2:stop]
    placeholders = args[Int[1:3:states; (states + 1):2:stop]]
    if !allunique(placeholders) || any(x -> x.op !== :input, placeholders)
        throw(HotLoopError("Each placeholder of a loop needs an `input` node of its own."))
    end
    for (; placeholder, initial, next) in carried
        IR.array_type(placeholder) == IR.array_type(initial) == IR.array_type(next) ||
            throw(HotLoopError("A loop can't carry $placeholder from $initial to $next."))
    end
    for (column, matrix) in sequences
        IR.array_type(matrix) == (column.type, IR.trimmed([length(column), count])) ||
            throw(HotLoopError("$matrix doesn't hold $count of $column."))
    end
    results = IR.close_loop(count, carried, sequences, args[(stop + 1):end])
    isempty(results) && throw(HotLoopError("A loop needs a carried value or an output."))
    return IR.tuple_of(results)
end

function read_node(graph::IR.Graph, nodes::Vector{IR.Node}, line::AbstractString)::IR.Node
    name, element, args, sizes, numbers, names = fields_of(line, 5, 2)
    type = element == "tuple" ? Tuple : get(ELEMENTS, element, nothing)
    type === nothing && throw(HotLoopError("There is no type `$element`."))
    op, dims = Symbol(name), integers(sizes)
    attrs = Int[integers(numbers); name_attributes(op, names)]
    operands = numbered(nodes, integers(args))
    node = if op === :loop
        read_loop(operands, attrs)
    elseif op === :call
        read_call(operands, attrs)
    else
        IR.make(IR.draft(op, operands; graph, type, dims, attrs))
    end
    IR.array_type(node) == (type, IR.trimmed(dims)) || throw(HotLoopError("It gives $node."))
    return IR.operation(node).inline ? IR.operation(node).decomposition(node) : node
end

function read_port(name::String, nodes::Vector{IR.Node}, line::AbstractString)::IR.Port
    role, node, update, dims = fields_of(line, 2, 3)
    values = numbered(nodes, integers("$node $update"))
    return IR.Port(name, Symbol(role), integers(dims), values[1], values[2])
end

"Call `read(line)` on each line of `text`, and name the line in an error."
function each_line(@nospecialize(read), kind::String, text::String)::Nothing
    for (number, line) in enumerate(split(text, '\n'; keepempty = false))
        IR.explaining(() -> read(line), () -> "Invalid $kind $number, `$(first(line, 200))`")
    end
    return nothing
end

function graph_program(options::Options)::Program
    graph, nodes, ports = IR.Graph(), IR.Node[], IR.Port[]
    each_line("node", options["nodes"]::String) do line
        push!(nodes, read_node(graph, nodes, line))
    end
    each_line("port", options["ports"]::String) do line
        push!(ports, read_port(string(length(ports)), nodes, line))
    end
    numbers = Vector{Int}(options["checks"])
    flags = IR.explaining(() -> numbered(nodes, numbers), () -> "Invalid check")
    checks = IR.Check[IR.Check(flag, string(i - 1)) for (i, flag) in enumerate(flags)]
    program = Program(ports, checks)
    IR.verify(program)
    return program
end
