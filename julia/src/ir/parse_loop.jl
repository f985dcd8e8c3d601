# Reading `stablehlo.while` as a counted loop.
#
# StableHLO has only carried values. Enzyme's loops carry counters too, and whole tables of which
# each iteration reads or writes one column. Run as written, they could copy a table on every
# iteration. So the counters are found first. A column that is read at a counter then becomes a
# sequence, and one that is written there an output. Whatever doesn't fit that pattern stays a
# gather or a scatter.

"The value `start + step * i` in iteration `i`, which counts from 0."
const Affine = @NamedTuple{start::Int, step::Int}

const Counters = Dict{Node, Affine}

"`x` as an affine function of the iteration, if it is one."
function affine(x::Node, counters::Counters)::Union{Affine, Nothing}
    haskey(counters, x) && return counters[x]
    array_type(x) == (Int64, Int[]) || return nothing
    x.op === :constant && return Affine((x.value, 0))
    x.op in (:add, :subtract) || return nothing
    a, b = affine(x.args[1], counters), affine(x.args[2], counters)
    (a === nothing || b === nothing) && return nothing
    sign = x.op === :add ? 1 : -1
    return Affine((a.start + sign * b.start, a.step + sign * b.step))
end

"The carried integers that start at a constant, and change by a constant."
function find_counters(carried::Vector{Carried})::Counters
    counters = Counters()
    for (; placeholder, initial, next) in carried
        array_type(placeholder) == (Int64, Int[]) || continue
        change = affine(next, Counters(placeholder => Affine((0, 1))))
        if initial.op === :constant && change !== nothing && change.step == 1
            counters[placeholder] = Affine((initial.value, change.start))
        end
    end
    return counters
end

"How often a loop runs whose condition is `counter < constant`, or `nothing` for any other."
function trip_count(condition::Node, counters::Counters)::Union{Int, Nothing}
    condition.op === :less || return nothing
    counter, limit = affine(condition.args[1], counters), affine(condition.args[2], counters)
    (counter === nothing || limit === nothing) && return nothing
    counter.step == 1 && limit.step == 0 && limit.start > counter.start || return nothing
    return limit.start - counter.start
end

"A `while` whose counters are known."
struct Counted
    count::Int
    counters::Counters
end

"1 or -1 if a gather or a scatter visits each column of its table once, in that direction. Else 0."
function direction(loop::Counted, node::Node)::Int
    id = affine(node.args[2], loop.counters)
    size(node.args[1], 2) == loop.count && id !== nothing || return 0
    return id == Affine((0, 1)) ? 1 : id == Affine((loop.count - 1, -1)) ? -1 : 0
end

"A matrix with its columns in the order of the iterations."
function in_direction(matrix::Node, direction::Int)::Node
    return direction == 1 ? matrix : reversed_columns(matrix)
end

"The column that each iteration writes to a carried table, and the direction in which they go."
const ColumnWrite = @NamedTuple{column::Node, direction::Int}

"What an iteration writes to `x`, if it only sets or adds to one column, at a counter."
function column_write(loop::Counted, x::Carried)::Union{ColumnWrite, Nothing}
    table = x.placeholder
    adds = x.next.op === :add && table in x.next.args
    write = unreshaped(adds ? x.next.args[x.next.args[1] === table ? 2 : 1] : x.next)
    write.op === :scatter && length(write) == length(table) || return nothing
    direction(loop, write) != 0 || return nothing
    matrix, id, column = write.args
    (adds ? is_constant(matrix, 0) : unreshaped(matrix) === table) || return nothing
    adds && (column = apply(:add, gather(reshape_to(table, matrix.dims), id), column))
    return ColumnWrite((column, direction(loop, write)))
end

"What the body must compute, once the tables in `writes` are outputs."
function body_results(carried::Vector{Carried}, writes::Dict{Node, ColumnWrite})::Vector{Node}
    computed(x::Carried) = haskey(writes, x.placeholder) ? writes[x.placeholder].column : x.next
    return Node[computed(x) for x in carried]
end

"The carried tables that can be outputs: an iteration reads no column but the one that it writes."
function output_tables(loop::Counted, carried::Vector{Carried})::Dict{Node, ColumnWrite}
    writes = Dict{Node, ColumnWrite}()
    for x in carried
        write = column_write(loop, x)
        write === nothing || (writes[x.placeholder] = write)
    end
    while true
        before, results = length(writes), body_results(carried, writes)
        foreach(x -> delete!(writes, unreshaped(x)), results)
        for node in dependents(results, Node[x.placeholder for x in carried]), arg in node.args
            write = get(writes, unreshaped(arg), nothing)
            (write === nothing || node.op === :reshape) && continue
            reads_own = node.op === :gather && direction(loop, node) == write.direction
            reads_own || delete!(writes, unreshaped(arg))
        end
        length(writes) == before && return writes
    end
end

"The final value of each of a `while`'s carried values, computed by a counted loop."
function raise_loop(loop::Counted, all_carried::Vector{Carried})::Vector{Node}
    (; count, counters), graph = loop, all_carried[1].placeholder.graph
    carried = filter(x -> !haskey(counters, x.placeholder), all_carried)
    writes = output_tables(loop, carried)
    initial = Dict{Node, Node}(x.placeholder => x.initial for x in carried)
    results = body_results(carried, writes)
    nodes = dependents(results, Node[x.placeholder for x in all_carried])

    sequences, varying = Pair{Node, Node}[], Set{Node}(nodes)
    function column_of(matrix::Node)::Node
        is_uniform(matrix) && return broadcast_to(unbroadcast(matrix), [size(matrix, 1)])
        return last(push!(sequences, input(graph, matrix.type, [size(matrix, 1)]) => matrix)).first
    end
    replaced = Dict{Node, Node}()
    latest(x::Node)::Node = get(replaced, x, x)
    for node in nodes
        table = node.op === :gather && direction(loop, node) != 0 ? unreshaped(node.args[1]) : node
        replaced[node] = if haskey(counters, node)
            steps = apply(:multiply, iota(graph, [1, count]), counters[node].step)
            column_of(apply(:add, steps, counters[node].start))
        elseif table !== node && (haskey(writes, table) || !(table in varying))
            matrix = reshape_to(get(initial, table, table), node.args[1].dims)
            column_of(in_direction(matrix, direction(loop, node)))
        else
            rebuild(graph, node, Node[latest(arg) for arg in node.args])
        end
    end

    tables = findall(x -> haskey(writes, x.placeholder), carried)
    kept = setdiff(eachindex(carried), tables)
    with_next(x::Carried, next::Node) = Carried(x.placeholder, x.initial, latest(next))
    states = Carried[with_next(carried[i], results[i]) for i in kept]
    values = close_loop(count, states, sequences, Node[latest(results[i]) for i in tables])
    final = Dict{Node, Node}()
    for (x, (; start, step)) in counters
        final[x] = constant(graph, Int64, start + count * step)
    end
    for (x, value) in zip(carried[Int[kept; tables]], values)
        write = get(writes, x.placeholder, nothing)
        ordered = write === nothing ? value : in_direction(value, write.direction)
        final[x.placeholder] = reshape_to(ordered, x.placeholder.dims)
    end
    return Node[final[x.placeholder] for x in all_carried]
end

"Read a `while`, from its first line to the end of its regions, and name its results."
function read_while!(r::Reader, name::String, header::String)::Nothing
    bindings = collect(eachmatch(r"(%\w+) = (%[\w#]+)", header))
    initial = Written[lookup(r, String(found[2]), header) for found in bindings]
    placeholders = Node[input(r.graph, x.type, x.dims) for (x, _) in initial]
    for (found, placeholder, (_, dims)) in zip(bindings, placeholders, initial)
        r.values[found[1]] = (placeholder, dims)
    end
    expect(line::String) = strip(next_statement!(r)) == line || throw(unreadable(header))
    expect("cond {")
    condition = only(read_block!(r))
    expect("} do {")
    next = read_block!(r)
    expect("}")

    carried = Carried[Carried(placeholders[i], initial[i][1], next[i]) for i in eachindex(next)]
    counters = find_counters(carried)
    count = trip_count(condition, counters)
    count === nothing && throw(unreadable(header))
    for (i, value) in enumerate(raise_loop(Counted(count, counters), carried))
        r.values[length(carried) == 1 ? name : "$name#$(i - 1)"] = (value, initial[i][2])
    end
    return nothing
end

"""
A `dynamic_slice` or `dynamic_update_slice`, as a gather or a scatter of one column. The window must
be whole along the first axes, and one element thick along the rest.
"""
function parse_dynamic(s::Statement)::Node
    updates, whole = s.name == "stablehlo.dynamic_update_slice", s.shapes[1]
    window, starts = updates ? s.shapes[2] : s.dims, reverse(s.args[(2 + updates):end])
    first_cut = findfirst(window .!= whole)
    first_cut === nothing && return s.args[1 + updates]
    all(==(1), window[first_cut:end]) || throw(unreadable(s.text))
    id, columns = constant(s.args[1].graph, Int64, 0), 1
    for axis in first_cut:length(whole)
        id = apply(:add, id, apply(:multiply, convert_to(starts[axis], Int64), columns))
        columns *= whole[axis]
    end
    table = reshape_to(s.args[1], [prod(window), columns])
    updates || return reshape_to(gather(table, id), s.dims)
    return reshape_to(scatter(:scatter, table, id, reshape_to(s.args[2], [prod(window)])), s.dims)
end
