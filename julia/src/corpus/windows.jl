# Subsampling, and the window of each word that is left.

"What decides which pairs are drawn."
struct Sampler
    "For each id, the most that 32 random bits may be for an occurrence to be kept."
    keep::Ptr{UInt32}
    noise::Ptr{Bucket}
    vocab::Int
    window::Int
    negative::Int
    "The probability of the likeliest noise word."
    top_noise::Float64
end

"A word that subsampling kept. Its neighbours are the others from position `first` to `last`."
struct Window
    id::Int32
    first::Int32
    last::Int32
end

"Stop the windows from `start` to `stop` at the ends of that line. Returns the last that has pairs."
function end_line!(windows::Ptr{Window}, start::Int, stop::Int, reach::Int)::Int
    start == stop && return start - 1
    for position in max(start, stop - reach + 1):stop
        (; id, first, last) = unsafe_load(windows, position)
        unsafe_store!(windows, Window(id, first, min(last, stop % Int32)), position)
    end
    return stop
end

"Write the windows of `length` ids, each of a random reach, and return how many there are."
function find_windows!(
    windows::Ptr{Window},
    sampler::Sampler,
    ids::Ptr{Int32},
    length::Int,
    key::Int,
)::Int
    start, count = 1, 0
    for i in 1:length
        id = unsafe_load(ids, i)
        if id < 0
            count = end_line!(windows, start, count, sampler.window)
            start = count + 1
        else
            bits, position = mix(key, i), count + 1
            reach = below(sampler.window, bits) + 1
            first, last = max(start, position - reach), position + reach
            # A dropped word is written too, and then overwritten: a branch would be mispredicted.
            unsafe_store!(windows, Window(id, first % Int32, last % Int32), position)
            count += bits % UInt32 <= unsafe_load(sampler.keep, id + 1)
        end
    end
    return end_line!(windows, start, count, sampler.window)
end
