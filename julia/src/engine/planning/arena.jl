# Memory planning. Temporaries live in one arena, and those whose lifetimes don't overlap share a
# block.

"When a temporary buffer is in use, and by which lanes."
mutable struct Lifetime
    const buffer::Buffer
    const start::Float64
    const first_lane::Int
    finish::Float64
    lanes::UInt64
end

"The lifetimes of the temporaries, in order of their starts. Those of `pinned` never end."
function lifetimes_of(parts::Vector{Part}, pinned::Set{Buffer})::Vector{Lifetime}
    lifetimes, by_buffer = Lifetime[], Dict{Buffer, Lifetime}()
    for part in parts, access in part.instruction.accesses
        buffer = buffer_of(access.view)
        buffer.slot == ARENA_SLOT || continue
        life = get!(by_buffer, buffer) do
            return last(push!(lifetimes, Lifetime(buffer, part.start, part.lane, 0, 0)))
        end
        life.finish = buffer in pinned ? Inf : max(life.finish, part.finish)
        life.lanes |= UInt64(1) << (part.lane - 1)
    end
    return lifetimes
end

"The blocks of one size that one set of lanes uses, each by the index of its latest lifetime."
struct BlockPool
    "By the time at which each is freed."
    in_use::Heap
    "The most recently freed is last."
    free::Vector{Int}
end

"""
Give every temporary an offset, and return the arena's size. `parts` are in order of time.

A buffer takes over the most recently freed block of its size that the same lanes used, which is
likely to be in their caches still. The `pinned` outlive the step, so they share no block.
"""
function lay_out_arena!(parts::Vector{Part}, pinned::Set{Buffer})::Int
    lifetimes = lifetimes_of(parts, pinned)
    size, pools = 0, Dict{Tuple{Int, Int, UInt64}, BlockPool}()
    for (index, life) in enumerate(lifetimes)
        bytes = round_up(life.buffer.bytes, CACHE_LINE)
        key = (bytes, life.first_lane, life.lanes)
        (; in_use, free) = get!(() -> BlockPool(Heap(), Int[]), pools, key)
        while !isempty(in_use) && in_use[1][1] <= life.start
            push!(free, heap_pop!(in_use))
        end
        # Between lanes, reusing a small block would cost a signal and save nothing.
        if isempty(free) || life.finish == Inf || (count_ones(life.lanes) > 1 && bytes < 65536)
            life.buffer.offset = size
            # The gap keeps blocks whose size is a power of two out of each other's cache sets.
            size += bytes + (bytes % 1024 == 0 ? 5CACHE_LINE : 0)
        else
            life.buffer.offset = lifetimes[pop!(free)].buffer.offset
        end
        heap_push!(in_use, life.finish, index)
    end
    return size
end
