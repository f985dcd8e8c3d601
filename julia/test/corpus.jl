const Corpus = HotLoop.Corpus

function buckets_for(probabilities)
    buckets = Vector{Corpus.Bucket}(undef, length(probabilities))
    masses = probabilities .* length(probabilities)
    GC.@preserve buckets masses Corpus.fill_buckets!(
        pointer(buckets),
        pointer(masses),
        length(masses),
    )
    return buckets
end

"The rate times the weight, over all steps, of each pair of ids: as neighbours, and as noise."
function pair_totals(ids, noise; window, negative = 3, keep = ones(length(noise)), lr = 2.0^-10)
    vocab, centers, near, capacity = length(noise), 4, 4 + 2window, 3
    contexts = near + 5
    buckets, thresholds = buckets_for(noise), floor.(UInt32, keep .* typemax(UInt32))
    rows, columns = zeros(Int, centers, capacity), zeros(Int, contexts, capacity)
    weights, rates = zeros(Float32, centers, contexts, capacity), zeros(Float32, capacity)
    windows, totals = Vector{Corpus.Window}(undef, length(ids)), zeros(vocab, vocab, 2)
    GC.@preserve ids buckets thresholds rows columns weights rates windows begin
        sampler = Corpus.Sampler(
            pointer(thresholds),
            pointer(buckets),
            vocab,
            window,
            negative,
            maximum(noise),
        )
        room = map(pointer, (rows, columns, weights, rates))
        blocks = Corpus.Blocks(room..., centers, contexts, capacity)
        piece = Corpus.Piece(pointer(ids), length(ids), 7, 0, lr, lr)
        Corpus.make_steps!(blocks, pointer(windows), sampler, piece) do steps
            for s in 1:steps, j in 1:contexts, i in 1:centers
                totals[rows[i, s] + 1, columns[j, s] + 1, 1 + (j > near)] += rates[s] *
                    weights[i, j, s]
            end
            return true
        end
    end
    return totals[:, :, 1] ./ lr, totals[:, :, 2] ./ lr
end

@testset "buckets give each word its probability" begin
    rng = Xoshiro(1)
    for n in (1, 2, 3, 10, 257), power in (0, 1, 8)
        wanted = rand(rng, n).^power .* (rand(rng, n) .< 0.8) .+ ((1:n) .== 1) ./ 8
        wanted, found = shuffle(rng, wanted ./ sum(wanted)), zeros(n)
        for (i, bucket) in enumerate(buckets_for(wanted))
            found[i] += bucket.threshold / 2^32 / n
            found[bucket.alias + 1] += (1 - bucket.threshold / 2^32) / n
        end
        @test maximum(abs, found - wanted) < 1.0e-9
        @test all(iszero, found[wanted .== 0])
    end
end

@testset "a window of 1 pairs exactly the words that touch on a line, at rate $lr" for lr in (
        2.0^-10,
        1.0,
    )
    ids, expected = rand(Xoshiro(2), Int32(-1):Int32(4), 500), zeros(5, 5)
    for (a, b) in zip(ids, ids[2:end])
        min(a, b) >= 0 && (expected[a + 1, b + 1] += 1)
    end
    near, noise = pair_totals(ids, fill(0.2, 5); window = 1, lr)
    @test near ≈ expected + expected' rtol = 1.0e-6
    @test sum(noise; dims = 2) ≈ 3sum(near; dims = 2) rtol = 1.0e-6
end

@testset "windows are of every reach alike, and noise follows its distribution" begin
    lines, probabilities = 4000, collect(1:7) ./ 28
    near, noise = pair_totals(repeat(Int32[0:6; -1], lines), probabilities; window = 4)
    expected = [i == j ? 0 : max(0, 5 - abs(i - j)) / 4 for i in 1:7, j in 1:7]
    # Five standard deviations of the least certain entry.
    @test maximum(abs, near ./ lines - expected) < 5sqrt(0.25 / lines)
    @test (near .== 0) == (expected .== 0)
    @test maximum(abs, vec(sum(noise; dims = 1)) ./ sum(noise) - probabilities) < 0.015
end

@testset "a dropped word leaves no gap" begin
    lines = 4000
    ids = repeat(Int32[0, 1, 2, -1], lines)
    near, _ = pair_totals(ids, fill(1 / 3, 3); window = 1, keep = [1, 0.25, 1])
    @test near[1, 2] + near[1, 3] == lines
    @test abs(near[1, 2] / lines - 0.25) < 5sqrt(0.25 * 0.75 / lines)
end

@testset "a block's step is the sum of word2vec's steps for its pairs" begin
    rng = Xoshiro(3)
    tables = (; center = randn(rng, 7, 4), context = randn(rng, 7, 4))
    block = (; center_ids = [2, 4, 2], context_ids = [1, 2, 1, 3, 3], weights = rand(
        rng,
        3,
        5,
    ), lr = 0.1)
    labels = Float64[j <= 3 for _ in 1:3, j in 1:5]
    expected, total = deepcopy(tables), 0.0
    for (i, a) in enumerate(block.center_ids), (j, b) in enumerate(block.context_ids)
        p = 1 / (1 + exp(-dot(tables.center[:, a], tables.context[:, b])))
        push = block.lr * block.weights[i, j] * (labels[i, j] - p)
        expected.center[:, a] += push * tables.context[:, b]
        expected.context[:, b] += push * tables.center[:, a]
        total -= block.weights[i, j] * log(j <= 3 ? p : 1 - p)
    end
    found = compiled(HotLoop.Models.skipgram_update, tables, block, labels)
    @test close_values(found, (expected, total / sum(block.weights[:, 1:3])))
end
