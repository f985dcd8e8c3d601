"When a temporary buffer is in use, and by which lanes."
mutable struct Lifetime
    const buffer::Buffer
    const start::Float64
    const first_lane::Int
    finish::Float64
    lanes::UInt64
end

"""
Give every temporary an offset, and return the arena's size. `parts` are in order of time.

A buffer takes over the most recently freed block of its size that the same lanes used, which is
likely to be in their caches still. `pinned` is read after the step, so its block is never freed.
"""
function lay_out_arena!(parts::Vector{Part}, pinned::Union{Buffer, Nothing})::Int
    lifetimes, by_buffer = Lifetime[], Dict{Buffer, Lifetime}()
    for part in parts, access in part.instruction.accesses
        buffer = buffer_of(access.view)
        buffer.slot == ARENA_SLOT || continue
        life = get!(
            () -> last(push!(lifetimes, Lifetime(buffer, part.start, part.lane, 0, 0))),
            by_buffer,
            buffer,
        )
        life.finish = buffer === pinned ? Inf : max(life.finish, part.finish)
        life.lanes |= UInt64(1) << (part.lane - 1)
    end
    size, tenants = 0, Dict{Tuple{Int, Int, UInt64}, Vector{Lifetime}}()
    for life in lifetimes
        bytes = round_up(life.buffer.bytes, CACHE_LINE)
        blocks = get!(() -> Lifetime[], tenants, (bytes, life.first_lane, life.lanes))
        free = findall(old -> old.finish <= life.start, blocks)
        # Between lanes, reusing a small block would cost a signal and save nothing.
        if isempty(free) || (count_ones(life.lanes) > 1 && bytes < 65536)
            life.buffer.offset = size
            # The gap keeps blocks whose size is a power of two out of each other's cache sets.
            size += bytes + (bytes % 1024 == 0 ? 5CACHE_LINE : 0)
            push!(blocks, life)
        else
            i = argmax(i -> blocks[i].finish, free)
            life.buffer.offset, blocks[i] = blocks[i].buffer.offset, life
        end
    end
    return size
end
