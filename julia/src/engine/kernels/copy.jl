# Copies between strided views. Transposes, slices, broadcasts and joins all come down to these.

"Two strided layouts of the same elements, with neighbouring axes merged where both allow it."
struct Walk
    dims::Vector{Int}
    to::Vector{Int}
    from::Vector{Int}
end

function Walk(target::View, source::View)
    dims, to, from = Int[], Int[], Int[]
    for (axis, n) in enumerate(target.dims)
        n == 1 && continue
        t, f = stride(target, axis), stride(source, axis)
        if !isempty(dims) && t == to[end] * dims[end] && f == from[end] * dims[end]
            dims[end] *= n
        else
            push!(dims, n), push!(to, t), push!(from, f)
        end
    end
    while length(dims) < 2
        push!(dims, 1), push!(to, 1), push!(from, 1)
    end
    return Walk(dims, to, from)
end

"The offset of element `index`, from 0, of an array with these sizes and strides."
function walk_offset(dims::Vector{Int}, strides::Vector{Int}, index::Int)::Int
    offset = 0
    for (n, stride) in zip(dims, strides)
        index, place = divrem(index, n)
        offset += place * stride
    end
    return offset
end

"Copy from `W` to `2W` elements, as the first `W` and the last."
@inline function copy_ends(::Val{W}, target::Ptr{T}, source::Ptr{T}, n::Int) where {W, T}
    store(target, load(Vec{W, T}, source))
    return store(ahead(target, n - W), load(Vec{W, T}, ahead(source, n - W)))
end

"Fill at least `W` elements. The last vector overlaps the one before."
@inline function fill_run(value::Vec{W, T}, target::Ptr{T}, n::Int) where {W, T}
    @rolled for i in 0:W:(n - W - 1)
        store(ahead(target, i), value)
    end
    return store(ahead(target, n - W), value)
end

@inline function copy_run(
    ::Val{W},
    target::Ptr{T},
    to::Int,
    source::Ptr{T},
    from::Int,
    n::Int,
) where {W, T}
    if n == 1
        unsafe_store!(target, unsafe_load(source))
    elseif to == 1 && from == 1 && n >= W
        # The last vector overlaps the one before, since masked stores are slow on some processors.
        i = 0
        @rolled while i + W < n
            store(ahead(target, i), load(Vec{W, T}, ahead(source, i)))
            i += W
        end
        store(ahead(target, n - W), load(Vec{W, T}, ahead(source, n - W)))
    elseif to == 1 && from == 1 && n <= 8
        n >= 4 ? copy_ends(Val(4), target, source, n) : copy_ends(Val(2), target, source, n)
    elseif to == 1 && from == 1
        copy_ends(Val(8), target, source, n)
    elseif to == 1 && from == 0 && n >= 4
        value = unsafe_load(source)
        n >= W ? fill_run(Vec{W, T}(value), target, n) : fill_run(Vec{4, T}(value), target, n)
    elseif to == 1 && from == -1 && n >= 4
        @rolled for start in 0:4:(n - 1)
            i = min(start, n - 4)
            backwards = load(Vec{4, T}, ahead(source, -i - 3))
            store(ahead(target, i), shuffle(backwards, backwards, Val((3, 2, 1, 0))))
        end
    elseif to == 1 && from == 2 && n >= 4
        # The second load starts one early, so that it doesn't reach past the last element.
        @rolled for start in 0:4:(n - 1)
            i = min(start, n - 4)
            low, high = load(Vec{4, T}, ahead(source, 2i)), load(Vec{4, T}, ahead(source, 2i + 3))
            store(ahead(target, i), shuffle(low, high, Val((0, 2, 5, 7))))
        end
    else
        @rolled for i in 0:(n - 1)
            unsafe_store!(ahead(target, i * to), unsafe_load(ahead(source, i * from)))
        end
    end
    return nothing
end

"Copy `count` elements of a walk, starting at element `first`."
@noinline function copy_walk(
    ::Val{W},
    target::Ptr{T},
    source::Ptr{T},
    walk::Walk,
    first::Int,
    count::Int,
) where {W, T}
    (; dims, to, from) = walk
    @inbounds rows, columns, to_row, from_row, to_column, from_column = dims[1],
        dims[2],
        to[1],
        from[1],
        to[2],
        from[2]
    run, row = first < rows ? (0, first) : divrem(first, rows)
    @inbounds while count > 0
        t, s, rest = target, source, run
        for axis in 2:length(dims)
            rest == 0 && break
            rest, index = divrem(rest, dims[axis])
            t, s = ahead(t, index * to[axis]), ahead(s, index * from[axis])
        end
        for _ in (run < columns ? run : run % columns):(columns - 1)
            n = min(rows - row, count)
            copy_run(Val(W), ahead(t, row * to_row), to_row, ahead(s, row * from_row), from_row, n)
            t, s = ahead(t, to_column), ahead(s, from_column)
            run, row, count = run + 1, 0, count - n
            count == 0 && break
        end
    end
    return nothing
end

function walk_cost(walk::Walk, width::Int)::Float64
    vectors = walk.to[1] == 1 && walk.from[1] in (0, 1) ?
        cld(walk.dims[1], width) :
        walk.dims[1] / 2
    return prod(walk.dims[2:end]) * (1.5 + 0.05 * width * vectors)
end

struct Copy{T, W} <: Kernel
    target::Address
    source::Address
    walk::Walk
    count::Int
end

function execute(kernel::Copy{T, W}, frame::Frame, from::Int, to::Int) where {T, W}
    first, stop = from * FLAT_UNIT, min(to * FLAT_UNIT, kernel.count)
    target, source = locate(T, frame, kernel.target), locate(T, frame, kernel.source)
    return copy_walk(Val(W), target, source, kernel.walk, first, stop - first)
end

function walk_instruction(target::View, source::View, walk::Walk, width::Int)::Instruction
    count = length(target)
    kernel = Copy{carrier(target.type), width}(target.address, source.address, walk, count)
    accesses = [flat_access(source, false), flat_access(target, true)]
    return Instruction(
        kernel,
        accesses,
        cld(count, FLAT_UNIT),
        max(walk_cost(walk, width), memory_cost(accesses)),
    )
end
