# Running reductions and sorting, down the columns of a dense array. The units are the columns.

"Float32s are accumulated as Float64s, as torch does."
struct Scan{T} <: Kernel
    result::Address
    x::Address
    rows::Int
    multiplies::Bool
end

function execute(kernel::Scan{T}, frame::Frame, from::Int, to::Int) where {T}
    out, x = locate(T, frame, kernel.result), locate(T, frame, kernel.x)
    for column in from:(to - 1)
        total = convert(T === Float32 ? Float64 : T, kernel.multiplies)
        for i in (column * kernel.rows + 1):((column + 1) * kernel.rows)
            total = kernel.multiplies ? total * unsafe_load(x, i) : total + unsafe_load(x, i)
            unsafe_store!(out, convert(T, total), i)
        end
    end
    return nothing
end

"A merge sort of each column's keys, with their positions, between two halves of scratch."
struct Argsort{T} <: Kernel
    result::Address
    x::Address
    rows::Int
    descending::Bool
end

struct Ranked
    key::Int64
    position::Int64
end

scratch_bytes(kernel::Argsort)::Int = 2kernel.rows * sizeof(Ranked)

"An integer that orders as `x` does. Both zeros get one key, and every NaN gets the largest."
sort_key(x::Integer)::Int64 = x
function sort_key(x::AbstractFloat)::Int64
    size = reinterpret(Int64, abs(Float64(x)))
    return isnan(x) ? typemax(Int64) : x < 0 ? -size : size
end

"Merge each two neighbouring sorted runs of `run` elements."
function merge_runs(target::Ptr{Ranked}, source::Ptr{Ranked}, n::Int, run::Int)::Nothing
    for start in 0:(2run):(n - 1)
        middle, stop = min(start + run, n), min(start + 2run, n)
        left, right = start, middle
        for i in start:(stop - 1)
            a, b = unsafe_load(source, min(left + 1, n)), unsafe_load(source, min(right + 1, n))
            takes_left = (right == stop) | ((left < middle) & (a.key <= b.key))
            unsafe_store!(target, ifelse(takes_left, a, b), i + 1)
            left, right = left + takes_left, right + !takes_left
        end
    end
    return nothing
end

function execute(kernel::Argsort{T}, frame::Frame, from::Int, to::Int) where {T}
    out, x, n = locate(Int64, frame, kernel.result), locate(T, frame, kernel.x), kernel.rows
    for column in from:(to - 1)
        source, run = Ptr{Ranked}(frame.scratch), 1
        target = ahead(source, n)
        for i in 1:n
            key = sort_key(unsafe_load(x, column * n + i))
            unsafe_store!(source, Ranked(kernel.descending ? ~key : key, i - 1), i)
        end
        while run < n
            merge_runs(target, source, n, run)
            source, target, run = target, source, 2run
        end
        for i in 1:n
            unsafe_store!(out, unsafe_load(source, i).position, column * n + i)
        end
    end
    return nothing
end

function ordered_instruction(node::Node, result::View, x::View)::Instruction
    rows, sorts = size(x, 1), node.op === :argsort
    dims = [rows, length(x) ÷ rows]
    kernel = sorts ?
        Argsort{x.type}(result.address, x.address, rows, node.attrs[1] == 1) :
        Scan{x.type}(result.address, x.address, rows, node.op === :cumprod)
    accesses = [reading(reshaped(x, dims), 2), writing(reshaped(result, dims), 2)]
    return Instruction(kernel, accesses, dims[2], length(x) * (sorts ? 3 * log2(2rows) : 1.2))
end
