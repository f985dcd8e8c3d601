# Several results, conditions and loops.

# A node whose results are its arguments. `IR.result` looks through it, so no back end meets one.
define(
    :tuple;
    arity = at_least(1),
    shape = node -> map(array_type, node.args),
    reference = (_, xs...) -> xs,
    examples = [x -> IR.tuple_of([x(3), x(Bool, 2, 2)])],
)

# Result number `attrs[1]` of a node that has several.

function result_shape(node::Node)::ArrayType
    results, index = node.args[1].results, node.attrs[1]
    @require node index in eachindex(results) "asks for number $index of $(length(results))"
    return results[index]
end

"A sum and its running totals."
function example_loop(start::Node, xs::Node)::Node
    (total,), _ = IR.counted_loop(size(xs, 2), [start], [xs]) do (sum,), (x,)
        next = apply(:add, sum, x)
        return [next], [next]
    end
    return total.args[1]
end

define(
    :result;
    arity = 1:1,
    attributes = 1:1,
    types = IR.NUMBERS,
    shape = result_shape,
    build = node -> IR.result(node.args[1], node.attrs[1]),
    reference = (node, results) -> results[node.attrs[1]],
    stablehlo = (p, node) -> p.tuples[node.args[1]][node.attrs[1]],
    view = (l, node) -> l.tuples[node.args[1]][node.attrs[1]],
    examples = [x -> IR.result(example_loop(x(3), x(3, 4)), 2)],
)

# `flag ? yes : no`, where a back end skips the work that only `yes` needs.

function when_shape(node::Node)::ArrayType
    flag, yes, no = node.args
    @require node array_type(flag) == (Bool, Int[]) "needs one Bool as its flag, not $flag"
    @require node array_type(yes) == array_type(no) "has unlike sides, $yes and $no"
    return array_type(yes)
end

"""
Both sides write one buffer, each under its own condition. `yes` is computed straight into it if it
can be.
"""
function lower_when(l::Lowering, node::Node)::View
    flag, yes, no = node.args
    result, other = view_of(l, yes), view_of(l, no)
    writers = Engine.writers_of(l, Engine.buffer_of(result))
    is_guarded = !isempty(writers) && all(writer -> (flag => true) in writer.guards, writers)
    if !(is_guarded && Engine.is_whole(result))
        source, result = result, temporary(l, node)
        push!(emit_copy!(l, result, source, node).guards, flag => true)
    end
    push!(emit_copy!(l, result, other, node).guards, flag => false)
    return result
end

define(
    :when;
    arity = 3:3,
    shape = when_shape,
    build = node -> IR.when(node.args...),
    reference = (_, flag, yes, no) -> flag[] ? yes : no,
    # `ir/branches.jl` prints a costly one as a branch instead.
    stablehlo = print_select,
    kernel = lower_when,
    examples = [x -> IR.when(x(Bool), x(5, 3), x(5, 3))],
)

# A counted loop, whose `value` is an `IR.Loop`.

function loop_shape(node::Node)::Vector{ArrayType}
    loop = node.value
    @require node loop isa IR.Loop "has no body"
    (; body, count, carried, sequences) = loop::IR.Loop
    @require node count >= 1 "must run at least once, not $count times"
    fits = 0 <= carried <= length(body.results) && 0 <= sequences <= length(node.args) - carried
    fits &= length(body.parameters) == length(node.args)
    @require node fits "has a body that doesn't fit its arguments"
    stacked(x::Node)::ArrayType = (x.type, IR.trimmed([length(x), count]))
    for (i, (x, arg)) in enumerate(zip(body.parameters, node.args))
        expected = IR.is_sequence(loop, i) ? stacked(x) : array_type(x)
        @require node array_type(arg) == expected "needs $expected as argument $i, not $arg"
    end
    for (arg, next) in zip(node.args[1:carried], body.results)
        @require node array_type(next) == array_type(arg) "carries $arg, but its body gives $next"
    end
    return ArrayType[map(array_type, node.args[1:carried]); map(stacked, IR.outputs_of(loop))]
end

function loop_reference(node::Node, @nospecialize(args...))::Vector{Any}
    loop, values = node.value::IR.Loop, collect(Any, args)
    outputs = Vector{Any}[Any[] for _ in IR.outputs_of(loop)]
    for step in 1:loop.count
        parameter(i::Int, x::Array) = IR.is_sequence(loop, i) ? with_rank(x, 2)[:, step] : x
        results = IR.interpret(loop.body, Any[parameter(i, x) for (i, x) in enumerate(values)])
        values[1:loop.carried] = results[1:loop.carried]
        foreach(push!, outputs, results[(loop.carried + 1):end])
    end
    return Any[values[1:loop.carried]; Any[stack(columns) for columns in outputs]]
end

"Column `index` of a matrix. `origin` is the number 0."
function print_column(p::Printer, matrix::Tensor, index::Tensor, origin::Tensor)::Tensor
    args, rows = Tensor[matrix, index, origin], matrix.dims[1]
    text = "stablehlo.dynamic_slice $(names_of(args)), sizes = [1, $rows]"
    return emit(p, text, args, matrix.type, [rows, 1])
end

"One iteration of a `while`, whose `state` is a counter, the carried values and the outputs so far."
function print_iteration(
    p::Printer,
    loop::IR.Loop,
    args::Vector{Tensor},
    state::Vector{Tensor},
    origin::Tensor,
)::Vector{Tensor}
    index, stacks = state[1], state[(loop.carried + 2):end]
    parameters = map(enumerate(loop.body.parameters)) do (i, x)
        i <= loop.carried && return state[1 + i]
        IR.is_sequence(loop, i) || return args[i]
        return reshaped(p, print_column(p, args[i], index, origin), x.dims)
    end
    shapes = Shape[x.dims for x in loop.body.results[1:(loop.carried)]]
    append!(shapes, Shape[[length(y), 1] for y in IR.outputs_of(loop)])
    next = IR.print_body(p, loop.body, parameters, shapes)
    for (i, stack) in zip((loop.carried + 1):length(next), stacks)
        operands = Tensor[stack, next[i], index, origin]
        text = "stablehlo.dynamic_update_slice $(names_of(operands))"
        next[i] = emit(p, text, operands, stack.type, stack.dims)
    end
    counted = emit(p, "stablehlo.add $(index.name), $(scalar(p, 1).name)", Int64, Int[])
    return pushfirst!(next, counted)
end

function print_loop(p::Printer, node::Node)::Vector{Tensor}
    loop = node.value::IR.Loop
    rank(i::Int, x::Node)::Int = IR.is_sequence(loop, i) ? 2 : length(x.dims)
    args = Tensor[ranked(p, x, rank(i, x)) for (i, x) in enumerate(node.args)]
    origin, limit = scalar(p, 0), scalar(p, loop.count)
    initial = Tensor[origin; args[1:loop.carried]]
    for y in IR.outputs_of(loop)
        zeros = "stablehlo.constant dense<$(IR.literal(zero(y.type)))>"
        push!(initial, emit(p, zeros, y.type, [length(y), loop.count]))
    end
    state, name = Tensor[fresh(p, x.type, x.dims) for x in initial], fresh(p, Int64, Int[]).name
    bindings = join(String["$(x.name) = $(start.name)" for (x, start) in zip(state, initial)], ", ")
    println(p.io, "  $name:$(length(state)) = stablehlo.while($bindings) : $(types_of(state))")
    println(p.io, "  cond {")
    compared = Tensor[state[1], limit]
    goes_on = emit(p, "stablehlo.compare LT, $(names_of(compared))", compared, Bool, Int[])
    println(p.io, "  stablehlo.return $(goes_on.name) : tensor<i1>\n  } do {")
    next = print_iteration(p, loop, args, state, origin)
    println(p.io, "  stablehlo.return $(names_of(next)) : $(types_of(next))\n  }")
    return IR.numbered_results(name, state)[2:end]
end

function lower_loop(l::Lowering, node::Node)::Vector{View}
    loop = node.value::IR.Loop
    args = map(eachindex(node.args)) do i
        view = view_of(l, node.args[i])
        i <= loop.carried && return copied!(l, view, node)
        has_dense_columns = IR.is_sequence(loop, i) && Engine.is_contiguous(view, 1)
        return has_dense_columns ? view : dense_view_of(l, node.args[i])
    end
    order = loop.backwards ? [0, 1, loop.count - 1, -1] : Int[]
    outputs = View[
        Engine.window(temporary(l, type, dims), order, dims)
        for (type, dims) in node.results[(loop.carried + 1):end]
    ]
    emit!(l, Engine.loop_instruction(l, loop, args, outputs), node)
    return View[args[1:loop.carried]; outputs]
end

"A loop whose carried values swap places, and which reads a value from outside."
function example_swapping_loop(x::Function)::Node
    scale = x(3)
    (last, _), _ = IR.counted_loop(4, [x(3, 2), x(3, 2)], [x(3, 4)]) do (a, b), (column,)
        next = [apply(:add, apply(:multiply, b, scale), column), a]
        return next, [IR.transposed(a), apply(:less, b, 1)]
    end
    return last.args[1]
end

define(
    :loop;
    arity = at_least(1),
    attributes = 1:1,
    types = IR.NUMBERS,
    shape = loop_shape,
    reference = loop_reference,
    stablehlo = print_loop,
    kernel = lower_loop,
    costly = true,
    examples = [x -> example_loop(x(), x(1, 5)), example_swapping_loop],
)
