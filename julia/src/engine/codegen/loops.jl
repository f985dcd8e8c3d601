# A run of a map's operations as one loop in LLVM's IR. Values stay in the processor's registers,
# and broadcast or strided arrays are addressed where they are.
#
# The function takes a table of its operands' addresses, the block's first column, and its number of
# columns. The shapes are constants of the text, so a column's last vector has exactly the lanes
# that are left, and needs no mask.

"Whether a strided load or store is contiguous, or uniform, down each column."
function follows_columns(op::MicroOp, rows::Int)::Bool
    (; dims, to, from) = op.walk::Walk
    return rows > 1 && dims[1] % rows == 0 && to[1] == 1 && from[1] in (0, 1)
end

function can_join_loop(op::MicroOp, rows::Int)::Bool
    op.per_column && return false
    op.walk === nothing || return follows_columns(op, rows)
    return op.code > 0 ? is_compiled(op.code) : op.code != COUNT_UP
end

"A loop's table of addresses must fit in front of the registers."
const MOST_OPERANDS = FIRST_REGISTER ÷ sizeof(Int)
const MOST_JOINED = MOST_OPERANDS ÷ 2

"The runs of a map's operations that are worth making loops."
function loop_ranges(kernel::Map)::Vector{UnitRange{Int}}
    ranges, ops, index = UnitRange{Int}[], kernel.ops, 1
    while index <= length(ops)
        first, reduced, operands = index, Operand[], Set{Operand}()
        while index <= length(ops) && index - first < MOST_JOINED
            op = ops[index]
            # A column's reduction is known only once the loop has been down all of it.
            can_join_loop(op, kernel.rows) && !any(in(reduced), op.args) || break
            length(union!(operands, op.args, [op.result])) <= MOST_OPERANDS || break
            is_reduction(op.code) && push!(reduced, op.result)
            index += 1
        end
        index - first > 1 && push!(ranges, first:(index - 1))
        index = max(index, first + 1)
    end
    return ranges
end

"The state of writing one loop."
struct LoopWriter
    w::Writer
    kernel::Map
    range::UnitRange{Int}
    "What the table holds."
    operands::Vector{Operand}
    "The code before the loops, and that at the head of each column."
    entry::Writer
    head::Writer
    "Addresses and numbers that those have found already."
    known::Dict{Tuple{Symbol, Operand, Int}, String}
end

function base_address!(lw::LoopWriter, x::Operand)::String
    return get!(lw.known, (:base, x, 0)) do
        slot = write!(lw.entry, "getelementptr ptr, ptr %table, i64 $(length(lw.operands))")
        push!(lw.operands, x)
        return write!(lw.entry, "load ptr, ptr $slot")
    end
end

function offset!(w::Writer, address::String, type::DataType, index::String)::String
    return write!(w, "getelementptr $(llvm_name(type)), ptr $address, i64 $index")
end

"The address of the present column of a dense operand that has `rows` elements in each."
function column_address!(lw::LoopWriter, x::Operand, type::DataType, rows::Int)::String
    return get!(lw.known, (:column, x, rows)) do
        index = write!(lw.head, "mul i64 $(is_register(x) ? "%j" : "%column"), $rows")
        return offset!(lw.head, base_address!(lw, x), type, index)
    end
end

"The address of the present column of the strided memory that operation `index` loads or stores."
function strided_address!(lw::LoopWriter, index::Int, type::DataType)::String
    op, w = lw.kernel.ops[index], lw.head
    (; dims, to, from) = op.walk::Walk
    x, strides = is_load(op.code) ? (op.args[1], from) : (op.result, to)
    return get!(lw.known, (:strided, x, index)) do
        rest, offset = "%column", "0"
        for (axis, (n, stride)) in enumerate(zip(dims, strides))
            axis == 1 && ((n, stride) = (n ÷ lw.kernel.rows, stride * lw.kernel.rows))
            place = axis == length(dims) ? rest : write!(w, "urem i64 $rest, $n")
            offset = write!(w, "add i64 $offset, $(write!(w, "mul i64 $place, $stride"))")
            rest = write!(w, "udiv i64 $rest, $n")
        end
        return offset!(w, base_address!(lw, x), type, offset)
    end
end

function load!(w::Writer, address::String, type::DataType, lanes::Int)::Value
    name = write!(w, "load $(llvm_name(lanes, type)), ptr $address, align 1")
    type === Bool && (name = write!(w, "trunc <$lanes x i8> $name to <$lanes x i1>"))
    return Value(name, type, lanes)
end

function store!(w::Writer, address::String, x::Value)::Nothing
    name = x.type === Bool ? write!(w, "zext $(typed(x)) to <$(x.lanes) x i8>") : x.name
    println(w.io, "store $(llvm_name(x.lanes, x.type)) $name, ptr $address, align 1")
    return nothing
end

"The number at `address` in every lane. `w` is where it is loaded, outside the innermost loop."
function load_number!(w::Writer, address::String, type::DataType, lanes::Int)::Value
    number = load!(w, address, type, 1)
    return shuffle!(w, number, number, zeros(Int, lanes))
end

"The element types of an operation's arguments. Loads, stores and broadcasts know only a size."
function argument_types(op::MicroOp)::Vector{DataType}
    op.code > 0 && return ROUTINES[op.code].args
    is_reduction(op.code) && return fill(ROW_REDUCTIONS[-40 - op.code][2], length(op.args))
    bytes = mod(-op.code, 10)
    return [bytes == 1 ? Bool : bytes == 4 ? Int32 : Int64]
end

function as_type!(w::Writer, x::Value, type::DataType)::Value
    x.type === type && return x
    return like!(w, x, "bitcast $(typed(x)) to $(vector_name(type, x.lanes))", type)
end

reduction_of(op::MicroOp)::Symbol = ROW_REDUCTIONS[-40 - op.code][1]

"""
Write the operations on `lanes` elements from row `row` on. `partials` has each reduction's state,
by its index, and is brought up to date.
"""
function write_vector!(lw::LoopWriter, row::String, lanes::Int, partials::Dict{Int, Partial})
    (; w, kernel, range), values = lw, Dict{Operand, Value}()
    ops, rows = kernel.ops, kernel.rows
    function place(x::Operand, type::DataType)::String
        x.uniform && return base_address!(lw, x)
        return offset!(w, column_address!(lw, x, type, rows), type, row)
    end
    function read(x::Operand, type::DataType)::Value
        value = get!(values, x) do
            x.uniform || return load!(w, place(x, type), type, lanes)
            return load_number!(lw.entry, place(x, type), type, lanes)
        end
        return as_type!(w, value, type)
    end
    for index in range
        op, types = ops[index], argument_types(ops[index])
        if is_reduction(op.code)
            partials[index] = absorb!(
                w,
                reduction_of(op),
                partials[index],
                map(read, op.args, types),
            )
            continue
        elseif is_store(op.code)
            address = offset!(w, strided_address!(lw, index, types[1]), types[1], row)
            store!(w, address, read(op.args[1], types[1]))
            continue
        end
        value = values[op.result] = if op.code > 0
            routine!(w, ROUTINES[op.code], map(read, op.args, types))
        elseif is_spread(op.code)
            load_number!(lw.head, column_address!(lw, op.args[1], types[1], 1), types[1], lanes)
        elseif (op.walk::Walk).from[1] == 0
            load_number!(lw.head, strided_address!(lw, index, types[1]), types[1], lanes)
        else
            load!(
                w,
                offset!(w, strided_address!(lw, index, types[1]), types[1], row),
                types[1],
                lanes,
            )
        end
        is_last = all(later -> ops[later].result != op.result, (index + 1):last(range))
        is_kept = !is_register(op.result) ||
            is_last && is_read_later(ops, last(range) + 1, op.result)
        is_kept && store!(w, place(op.result, value.type), value)
    end
    return nothing
end

"Write the loop over `stop` rows, `lanes` at a time, which is entered from the block `%head`."
function write_rows!(lw::LoopWriter, stop::String, lanes::Int, partials::Dict{Int, Partial})
    w, indices, initial = lw.w, sort!(collect(keys(partials))), copy(partials)
    for index in indices
        partials[index] = Value[Value(fresh_name!(w), x.type, x.lanes) for x in initial[index]]
    end
    carried, before = copy(partials), take!(w.io)
    write_vector!(lw, "%row", lanes, partials)
    body = take!(w.io)
    write(w.io, before, "rows:\n%row = phi i64 [0, %head], [%next_row, %rows]\n")
    for i in indices, (x, first, next) in zip(carried[i], initial[i], partials[i])
        type = vector_name(x.type, x.lanes)
        println(w.io, "$(x.name) = phi $type [$(first.name), %head], [$(next.name), %rows]")
    end
    write(w.io, body, "%next_row = add i64 %row, $lanes\n%more = icmp ult i64 %next_row, $stop\n")
    println(w.io, "br i1 %more, label %rows, label %rest")
    return nothing
end

"The blocks from `%head` on, for a map with columns."
function write_columns!(lw::LoopWriter, width::Int)::Nothing
    (; w, head), (; ops, rows) = lw, lw.kernel
    indices = filter(i -> is_reduction(ops[i].code), lw.range)
    lanes = isempty(indices) ? width : 2width
    partials = Dict{Int, Partial}(
        i => empty_partial(reduction_of(ops[i]), argument_types(ops[i])[1], lanes)
        for i in indices
    )
    println(head.io, "%j = phi i64 [0, %entry], [%next_j, %rest]\n%column = add i64 %first, %j")
    println(w.io, "br label $(rows >= lanes ? "%rows" : "%rest")")
    rows >= lanes && write_rows!(lw, string(rows - rows % lanes), lanes, partials)
    println(w.io, "rest:")
    rows % lanes > 0 && write_vector!(lw, string(rows - rows % lanes), rows % lanes, partials)
    for i in indices
        total = fold!(w, reduction_of(ops[i]), partials[i])
        store!(w, column_address!(lw, ops[i].result, total.type, 1), total)
    end
    println(w.io, "%next_j = add i64 %j, 1\n%goes_on = icmp ult i64 %next_j, %count")
    println(w.io, "br i1 %goes_on, label %head, label %done")
    return nothing
end

"The same for a map without columns. Only its last block may end within a vector."
function write_flat!(lw::LoopWriter, width::Int)::Nothing
    w, partials, left = lw.w, Dict{Int, Partial}(), lw.kernel.columns % width
    println(lw.head.io, "%j = add i64 0, 0\n%column = add i64 %first, 0")
    println(w.io, "%whole = and i64 %count, $(-width)\n%any = icmp ne i64 %whole, 0")
    has_vectors = lw.kernel.columns >= width
    println(w.io, has_vectors ? "br i1 %any, label %rows, label %rest" : "br label %rest")
    has_vectors && write_rows!(lw, "%whole", width, partials)
    println(w.io, "rest:\n%ends = icmp ne i64 %whole, %count\nbr i1 %ends, label %end, label %done")
    println(w.io, "end:")
    left > 0 && write_vector!(lw, "%whole", left, partials)
    println(w.io, "br label %done")
    return nothing
end

"A function's text from its parameters on, and the operands whose addresses it takes."
struct LoopText
    text::String
    operands::Vector{Operand}
end

function LoopText(kernel::Map{W}, range::UnitRange{Int}, declarations::Set{String}) where {W}
    count = Ref(0)
    w, entry, head = (Writer(IOBuffer(), count, declarations) for _ in 1:3)
    lw = LoopWriter(w, kernel, range, Operand[], entry, head, Dict())
    kernel.rows == 1 ? write_flat!(lw, W) : write_columns!(lw, W)
    start, top, rest = (String(take!(part.io)) for part in (entry, head, w))
    text = """
        (ptr %table, i64 %first, i64 %count) nounwind "min-legal-vector-width"="$(32W)" {
        entry:
        $(start)br label %head
        head:
        $top$(rest)done:
        ret void
        }
        """
    return LoopText(text, lw.operands)
end
