# A block is a run of consecutive words as centers. Its contexts are the same run with `window` more
# at each end, and then noise words. A matrix of weights says which of those pairs count.

"Room for `capacity` steps of `skipgram_update`."
struct Blocks
    center_ids::Ptr{Int}
    context_ids::Ptr{Int}
    weights::Ptr{Float32}
    lr::Ptr{Float32}
    centers::Int
    contexts::Int
    capacity::Int
end

"The room from step `step` on, counting from 0."
function from_step(blocks::Blocks, step::Int)::Blocks
    (; centers, contexts) = blocks
    return Blocks(
        blocks.center_ids + step * centers * sizeof(Int),
        blocks.context_ids + step * contexts * sizeof(Int),
        blocks.weights + step * centers * contexts * sizeof(Float32),
        blocks.lr + step * sizeof(Float32),
        centers,
        contexts,
        blocks.capacity - step,
    )
end

neighbour_columns(block::Blocks, sampler::Sampler)::Int = block.centers + 2sampler.window
weights_of(block::Blocks, column::Int) = block.weights +
    (column - 1) * block.centers * sizeof(Float32)

"""
Write the block whose first center is word `start` of `count`, all but its noise words and its rate.
Each neighbour brings `negative` draws of noise, whose weight the block's noise words share evenly.
"""
function write_pairs!(
    block::Blocks,
    sampler::Sampler,
    windows::Ptr{Window},
    count::Int,
    start::Int,
)::Nothing
    (; centers, contexts), near = block, neighbour_columns(block, sampler)
    # Positions outside the text have no weight, so any id serves.
    window_at(position::Int) = unsafe_load(windows, clamp(position, 1, count))
    noise = weights_of(block, near + 1)
    for i in 1:(centers * (near + 1))
        unsafe_store!(block.weights, 0.0f0, i)
    end
    for row in 1:centers
        unsafe_store!(block.center_ids, window_at(start + row - 1).id, row)
    end
    share = Float32(sampler.negative / (contexts - near))
    for column in 1:near
        position = start - sampler.window + column - 1
        window = window_at(position)
        unsafe_store!(block.context_ids, window.id, column)
        1 <= position <= count || continue
        for row in max(1, window.first - start + 1):min(centers, window.last - start + 1)
            weight = Float32(start + row - 1 != position)
            unsafe_store!(weights_of(block, column), weight, row)
            unsafe_store!(noise, unsafe_load(noise, row) + weight * share, row)
        end
    end
    for column in (near + 2):contexts
        unsafe_copyto!(weights_of(block, column), noise, centers)
    end
    return nothing
end

function draw_noise!(block::Blocks, sampler::Sampler, key::Int)::Nothing
    for column in (neighbour_columns(block, sampler) + 1):block.contexts
        unsafe_store!(
            block.context_ids,
            draw(sampler.noise, sampler.vocab, mix(key, column)),
            column,
        )
    end
    return nothing
end

"""
The most that a step's rate times one word's total weight may be. word2vec moves a vector after every
pair, so its errors correct themselves. A block adds up its pairs' steps first, and would overshoot.
"""
const MAX_PUSH = 4.0

"How many smaller steps a block must be taken in: more than one for repeated words or a high rate."
function parts_needed(block::Blocks, sampler::Sampler, lr::Float64)::Int
    near = neighbour_columns(block, sampler)
    noise, draws = weights_of(block, near + 1), block.contexts - near
    heaviest = total = 0.0f0
    for row in 1:block.centers
        id, weight = unsafe_load(block.center_ids, row), 0.0f0
        @simd for other in 1:block.centers
            same = unsafe_load(block.center_ids, other) == id
            weight += ifelse(same, unsafe_load(noise, other), 0.0f0)
        end
        heaviest, total = max(heaviest, weight), total + unsafe_load(noise, row)
    end
    as_center = heaviest * draws * (1 + 1 / sampler.negative)
    as_noise = total * max(1, draws * sampler.top_noise)
    return unsafe_trunc(Int, lr * max(as_center, as_noise) / MAX_PUSH) + 1
end

"A stretch of the corpus. The learning rate goes evenly from `first_lr` to `last_lr` along it."
struct Piece
    ids::Ptr{Int32}
    length::Int
    "With `position`, what all its random numbers follow from."
    seed::Int
    position::Int
    first_lr::Float64
    last_lr::Float64
end

"""
Turn a piece into steps, and call `take(steps)` each time that `blocks` is full and at the end. Stops,
and returns false, if that does. `windows` needs room for each of the piece's ids.
"""
function make_steps!(
    take::F,
    blocks::Blocks,
    windows::Ptr{Window},
    sampler::Sampler,
    piece::Piece,
)::Bool where {F}
    key = mix(mix(piece.seed, 0), piece.position)
    count, steps = find_windows!(windows, sampler, piece.ids, piece.length, mix(key, 0)), 0
    for start in 1:blocks.centers:count
        lr = piece.first_lr + (piece.last_lr - piece.first_lr) * (start - 1) / count
        part, parts = 0, 1
        while part < parts
            block = from_step(blocks, steps)
            write_pairs!(block, sampler, windows, count, start)
            part == 0 && (parts = parts_needed(block, sampler, lr))
            draw_noise!(block, sampler, mix(mix(key, start), part))
            unsafe_store!(block.lr, Float32(lr / parts))
            part, steps = part + 1, steps + 1
            if steps == blocks.capacity
                take(steps) || return false
                steps = 0
            end
        end
    end
    return steps == 0 || take(steps)
end
