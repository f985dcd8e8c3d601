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

function scan_instruction(result::View, x::View, multiplies::Bool)::Instruction
    kernel = Scan{x.type}(result.address, x.address, size(x, 1), multiplies)
    return columnwise(kernel, result, x, 1.2)
end

"An instruction that makes each column of `result` from that of `x`. `cost` is for each element."
function columnwise(kernel::Kernel, result::View, x::View, cost::Float64)::Instruction
    columns = length(x) ÷ size(x, 1)
    matrix(view::View) = reshaped(view, [size(view, 1), columns])
    accesses = [reading(matrix(x), 2), writing(matrix(result), 2)]
    return Instruction(kernel, accesses, columns, length(x) * cost)
end

"""
Finds the positions of each column's elements of rank `first` up to `stop`, counting from 0. It is a
radix sort from the leading digit, which leaves unsorted the buckets that hold none of those ranks.
"""
struct Argsort{T} <: Kernel
    result::Address
    x::Address
    rows::Int
    descending::Bool
    first::Int
    stop::Int
end

struct Ranked
    key::Int64
    position::Int64
end

"Up to this many elements are sorted by insertion."
const SHORT_RUN = 24
const MOST_DIGIT_BITS = 11

digit_bits(n::Int)::Int = min(64 - leading_zeros(n), MOST_DIGIT_BITS)

"How many elements are held at once. For a few leading ranks, that is far less than a column."
function candidates(kernel::Argsort)::Int
    return 8kernel.stop + 64 < kernel.rows ? 2kernel.stop + 8 : kernel.rows
end

function scratch_bytes(kernel::Argsort)::Int
    n, levels = candidates(kernel), cld(64, digit_bits(SHORT_RUN + 1))
    return 2n * sizeof(Ranked) + (levels << digit_bits(n)) * sizeof(Int)
end

"An integer that orders as `x` does. Both zeros get one key, and every NaN gets the largest."
@inline sort_key(x::Integer)::Int64 = x
@inline function sort_key(x::T)::Int64 where {T <: Float}
    bits, infinity = Int64(reinterpret(Signed, x)), Int64(reinterpret(Signed, T(Inf)))
    size = Int64(reinterpret(Signed, abs(x)))
    return ifelse(size > infinity, infinity + 1, flipsign(size, bits))
end

function insertion_sort(items::Ptr{Ranked}, n::Int)::Nothing
    for i in 2:n
        item, j = unsafe_load(items, i), i
        while j > 1 && item.key < unsafe_load(items, j - 1).key
            unsafe_store!(items, unsafe_load(items, j - 1), j)
            j -= 1
        end
        unsafe_store!(items, item, j)
    end
    return nothing
end

"""
Move the `items` of rank `first` up to `stop` to their places, with all lesser ones before them.
Equal keys keep their order. `spare` has room for `n` items, and `ends` for each level's buckets.
"""
function place_ranks(
    items::Ptr{Ranked},
    spare::Ptr{Ranked},
    ends::Ptr{Int},
    n::Int,
    first::Int,
    stop::Int,
)::Nothing
    n <= SHORT_RUN && return insertion_sort(items, n)
    low, high = typemax(Int64), typemin(Int64)
    @rolled for i in 1:n
        item = unsafe_load(items, i)
        low, high = min(low, item.key), max(high, item.key)
        unsafe_store!(spare, item, i)
    end
    low == high && return nothing
    # Digits count from the least key, so that the bits which all keys share take no pass.
    least, shift = low, max(64 - leading_zeros(high - low) - digit_bits(n), 0) & 63
    @inline bucket(key::Int64) = (key - least) >>> shift + 1
    buckets, total = bucket(high), 0
    ccall(:memset, Ptr{Cvoid}, (Ptr{Int}, Cint, Csize_t), ends, 0, buckets * sizeof(Int))
    @rolled for i in 1:n
        b = bucket(unsafe_load(spare, i).key)
        unsafe_store!(ends, unsafe_load(ends, b) + 1, b)
    end
    @rolled for b in 1:buckets
        count = unsafe_load(ends, b)
        unsafe_store!(ends, total, b)
        total += count
    end
    @rolled for i in 1:n
        item = unsafe_load(spare, i)
        place = unsafe_load(ends, bucket(item.key)) + 1
        unsafe_store!(items, item, place)
        unsafe_store!(ends, place, bucket(item.key))
    end
    shift == 0 && return nothing
    # Neighbouring short buckets share one insertion sort, which starts at `unsorted`.
    start, unsorted = 0, 0
    for b in 1:buckets
        finish = unsafe_load(ends, b)
        if finish <= first
            unsorted = finish
        elseif finish - start > SHORT_RUN
            insertion_sort(ahead(items, unsorted), start - unsorted)
            part, deeper = ahead(items, start), ahead(ends, buckets)
            place_ranks(part, spare, deeper, finish - start, first - start, stop - start)
            unsorted = finish
        end
        start = finish
        start >= stop && break
    end
    return insertion_sort(ahead(items, unsorted), start - unsorted)
end

function execute(kernel::Argsort{T}, frame::Frame, from::Int, to::Int) where {T}
    (; rows, first, stop), room, flip = kernel, candidates(kernel), -Int64(kernel.descending)
    items = Ptr{Ranked}(frame.scratch)
    spare, ends = ahead(items, room), Ptr{Int}(ahead(items, 2room))
    for column in from:(to - 1)
        x = ahead(locate(T, frame, kernel.x), column * rows)
        @inline key_at(i::Int) = xor(sort_key(unsafe_load(x, i + 1)), flip)
        @rolled for i in 0:(room - 1)
            unsafe_store!(items, Ranked(key_at(i), i), i + 1)
        end
        held, seen = room, room
        while seen < rows
            # Keep the best `stop` so far. Only what beats the last of them can still be wanted.
            place_ranks(items, spare, ends, held, stop - 1, stop)
            held, bar = stop, unsafe_load(items, stop).key
            while held < room && seen < rows
                key = key_at(seen)
                key < bar && unsafe_store!(items, Ranked(key, seen), held += 1)
                seen += 1
            end
        end
        place_ranks(items, spare, ends, held, first, stop)
        out = ahead(locate(Int64, frame, kernel.result), column * (stop - first))
        @rolled for i in 1:(stop - first)
            unsafe_store!(out, unsafe_load(items, first + i).position, i)
        end
    end
    return nothing
end

"`result` gets as many ranks as it has rows, from `first` on."
function argsort_instruction(result::View, x::View, descending::Bool, first::Int)::Instruction
    rows, count = size(x, 1), size(result, 1)
    kernel = Argsort{x.type}(result.address, x.address, rows, descending, first, first + count)
    return columnwise(kernel, result, x, 1 + (5candidates(kernel) + 10count) / rows)
end
