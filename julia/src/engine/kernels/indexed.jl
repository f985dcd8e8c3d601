# Reading and writing columns by id. No id can reach memory outside its table, checked or not.

"""
How many columns early a table's memory is asked for. A gather's random columns miss every cache,
and go to the second level, which can wait for more lines at once. A scatter's were mostly just
gathered.
"""
const GATHER_LOOKAHEAD = 32
const SCATTER_LOOKAHEAD = 8

@inline function prefetch_column(column::Ptr{T}, rows::Int, locality::Val) where {T}
    line, stop = UInt(column) & ~UInt(CACHE_LINE - 1), UInt(column) + min(rows * sizeof(T), 1024)
    while line < stop
        prefetch(Ptr{UInt8}(line), locality)
        line += CACHE_LINE
    end
    return nothing
end

"Copies the columns of a table that `ids` name. Its units are the ids."
struct Gather{T, W} <: Kernel
    result::Address
    table::Strided
    ids::Address
    rows::Int
    columns::Int
end

function execute(kernel::Gather{T, W}, frame::Frame, from::Int, to::Int) where {T, W}
    (; table, rows) = kernel
    out, ids, base = locate(T, frame, kernel.result),
        locate(Int64, frame, kernel.ids),
        locate(T, frame, table.address)
    @inline column(j) = ahead(
        base,
        clamp(unsafe_load(ids, j + 1), 0, kernel.columns - 1) * table.columns,
    )
    if rows == 1
        # The processor runs far enough ahead in so short a loop.
        @rolled for j in from:(to - 1)
            unsafe_store!(out, unsafe_load(column(j)), j + 1)
        end
        return nothing
    end
    for j in (from - GATHER_LOOKAHEAD):(to - 1)
        j + GATHER_LOOKAHEAD < to && prefetch_column(column(j + GATHER_LOOKAHEAD), rows, Val(2))
        j >= from && copy_run(Val(W), ahead(out, j * rows), 1, column(j), table.rows, rows)
    end
    return nothing
end

column_cost(rows::Int, type::DataType)::Float64 = (rows == 1 ? 1 : 4) + rows * sizeof(type) / 10

function gather_instruction(result::View, table::View, ids::View, width::Int)::Instruction
    rows, count = size(table, 1), length(ids)
    kernel = Gather{carrier(result.type), width}(
        result.address,
        Strided(table),
        ids.address,
        rows,
        size(table, 2),
    )
    accesses = [reading(table), reading(ids, 1), writing(result, 2)]
    return Instruction(kernel, accesses, count, count * column_cost(rows, result.type))
end

"""
With `Adds`, each column of `values` is multiplied by its entry of `scales` and added. The units are
the table's columns, so each gets its values in order, from one thread.
"""
struct Scatter{T, W, Adds} <: Kernel
    table::Address
    ids::Address
    values::Address
    scales::Strided
    rows::Int
    count::Int
end

function execute(kernel::Scatter{T, W, Adds}, frame::Frame, from::Int, to::Int) where {T, W, Adds}
    (; rows, count), V = kernel, Vec{W, T}
    table, ids, values = locate(T, frame, kernel.table),
        locate(Int64, frame, kernel.ids),
        locate(T, frame, kernel.values)
    scales = locate(T, frame, kernel.scales.address)
    if rows == 1
        @rolled for j in 0:(count - 1)
            at, new = unsafe_load(ids, j + 1), unsafe_load(values, j + 1)
            from <= at < to || continue
            if Adds
                factor = unsafe_load(ahead(scales, j * kernel.scales.columns))
                new = muladd(factor, new, unsafe_load(table, at + 1))
            end
            unsafe_store!(table, new, at + 1)
        end
        return nothing
    end
    for j in 0:(count - 1)
        coming = unsafe_load(ids, min(j + SCATTER_LOOKAHEAD + 1, count))
        from <= coming < to && prefetch_column(ahead(table, coming * rows), rows, Val(1))
        id = unsafe_load(ids, j + 1)
        from <= id < to || continue
        target, source = ahead(table, id * rows), ahead(values, j * rows)
        scale = V(Adds ? unsafe_load(ahead(scales, j * kernel.scales.columns)) : 0)
        each_vector(Val(W), rows) do i, lanes
            value = load(V, ahead(source, i), lanes)
            store(
                ahead(target, i),
                Adds ? muladd(scale, value, load(V, ahead(target, i), lanes)) : value,
                lanes,
            )
        end
    end
    return nothing
end

"Change a dense `table` in place. Without `scales`, the values replace what is there."
function scatter_instruction(
    table::View,
    ids::View,
    values::View,
    scales::Union{View, Nothing},
    width::Int,
)::Instruction
    adds, scales = scales !== nothing, something(scales, values)
    rows, count, type = size(table, 1), length(ids), adds ? table.type : carrier(table.type)
    type === Bool &&
        adds &&
        throw(HotLoopError("`scatter_add` needs a table of numbers, not Bools."))
    kernel = Scatter{type, width, adds}(
        table.address,
        ids.address,
        values.address,
        Strided(scales),
        rows,
        count,
    )
    accesses = [
        reading(ids),
        reading(values),
        reading(scales),
        reading(table, 2),
        writing(table, 2),
    ]
    return Instruction(kernel, accesses, size(table, 2), count * column_cost(rows, type), 4count)
end

"Keeps the `largest`, or else the smallest, of a vector's element and the values sent to it."
struct ScatterExtreme{T} <: Kernel
    table::Address
    ids::Address
    values::Address
    count::Int
    largest::Bool
end

function execute(kernel::ScatterExtreme{T}, frame::Frame, from::Int, to::Int) where {T}
    table, values = locate(T, frame, kernel.table), locate(T, frame, kernel.values)
    ids = locate(Int64, frame, kernel.ids)
    @rolled for j in 1:kernel.count
        at, new = unsafe_load(ids, j), unsafe_load(values, j)
        from <= at < to || continue
        old = unsafe_load(table, at + 1)
        wins = ifelse(kernel.largest, old < new, new < old) | isnan(new)
        unsafe_store!(table, ifelse(wins, new, old), at + 1)
    end
    return nothing
end

function scatter_extreme_instruction(table::View, ids::View, values::View, largest::Bool)
    count = length(ids)
    kernel = ScatterExtreme{table.type}(table.address, ids.address, values.address, count, largest)
    accesses = [reading(ids), reading(values), reading(table, 1), writing(table, 1)]
    return Instruction(kernel, accesses, length(table), count, 4count)
end

"Finds repeated ids with a hash table of positions, in scratch."
struct FirstPosition <: Kernel
    result::Address
    ids::Address
    count::Int
end

hash_slots(kernel::FirstPosition)::Int = nextpow(2, 2kernel.count)
scratch_bytes(kernel::FirstPosition)::Int = sizeof(Int64) * hash_slots(kernel)

function execute(kernel::FirstPosition, frame::Frame, ::Int, ::Int)
    out, ids, table = locate(Int64, frame, kernel.result),
        locate(Int64, frame, kernel.ids),
        Ptr{Int64}(frame.scratch)
    mask = hash_slots(kernel) - 1
    for slot in 0:mask
        unsafe_store!(ahead(table, slot), 0)
    end
    for position in 1:kernel.count
        id = unsafe_load(ids, position)
        slot = IR.mix(0, id) & mask
        while (found = unsafe_load(ahead(table, slot))) != 0 && unsafe_load(ids, found) != id
            slot = (slot + 1) & mask
        end
        found == 0 && unsafe_store!(ahead(table, slot), position)
        unsafe_store!(out, unsafe_load(ahead(table, slot)) - 1, position)
    end
    return nothing
end

function first_position_instruction(result::View, ids::View)::Instruction
    kernel = FirstPosition(result.address, ids.address, length(ids))
    return Instruction(kernel, [reading(ids), writing(result)], 1, 6length(ids))
end
