# Telling whether two programs are the same but for their constant arrays, so that one plan serves.

"A list of integers as the key of a dictionary. Base's hash of a long array reads only part of it."
struct Words
    list::Vector{Int}
end

Base.:(==)(a::Words, b::Words)::Bool = a.list == b.list

function Base.hash(words::Words, seed::UInt)::UInt
    for word in words.list
        seed = (seed + word % UInt) * (GOLDEN % UInt)
        seed = xor(seed, seed >>> 29)
    end
    return seed
end

"""
`program` with a `:hyper` port for each constant array, after its other inputs, and the arrays to
bind to those ports.
"""
function without_arrays(program::Program)::Tuple{Program, Vector{Any}}
    arrays = filter!(node -> node.op === :array, reachable(roots(program)))
    isempty(arrays) && return program, Any[]
    graph = arrays[1].graph
    inputs = Node[input(graph, x.type, x.dims) for x in arrays]
    values = substitute(graph, roots(program), Dict{Node, Node}(zip(arrays, inputs)))
    ports, place = copy(program.ports), count(!is_output, program.ports)
    splice!(ports, (place + 1):place, Port[Port("a constant", :hyper, x.dims, x) for x in inputs])
    splice!(values, (place + 1):place, inputs)
    bound = Any[reshape(x.value, x.dims...) for x in arrays]
    return with_roots(Program(ports, program.checks), values), bound
end

function describe!(list::Vector{Int}, body::Body)::Nothing
    places = Dict{Node, Int}()
    function counted!(numbers::Vector{Int})
        return append!(push!(list, length(numbers)), numbers)
    end
    for node in reachable(Node[body.parameters; body.results])
        places[node] = length(places)
        push!(list, objectid(node.op) % Int, objectid(node.type) % Int)
        counted!(node.dims)
        counted!(Int[places[x] for x in node.args])
        value = node.value
        if value isa Loop
            push!(list, value.count, value.carried, value.sequences, value.backwards)
            describe!(list, value.body)
        elseif value isa Objective
            describe!(push!(list, value.active), value.body)
        elseif node.op !== :input && node.op !== :variable  # whose attribute is a serial number
            counted!(node.attrs)
        end
    end
    counted!(Int[places[x] for x in body.parameters])
    counted!(Int[places[x] for x in body.results])
    return nothing
end

"Equal for two programs only if they compute the same. Names and messages don't count."
function fingerprint(program::Program)::Words
    list = Int[objectid(port.role) % Int for port in program.ports]
    inputs = Node[port.node for port in program.ports if !is_output(port)]
    describe!(list, Body(inputs, roots(program)))
    return Words(list)
end
