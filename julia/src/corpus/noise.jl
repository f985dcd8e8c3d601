# Drawing noise words in constant time, by Walker's alias method.

"A bucket gives its own id for 32 random bits below `threshold`, and otherwise `alias`."
struct Bucket
    threshold::UInt32
    alias::Int32
end

"Fill `count` buckets from `masses`, whose mean is 1 and which are used up."
function fill_buckets!(buckets::Ptr{Bucket}, masses::Ptr{Float64}, count::Int)::Nothing
    function next_heavy(i::Int)::Int
        while i <= count && unsafe_load(masses, i) < 1
            i += 1
        end
        return i
    end
    # What rounding leaves over keeps its whole bucket.
    for i in 1:count
        unsafe_store!(buckets, Bucket(0, (i - 1) % Int32), i)
    end
    heavy = next_heavy(1)
    for i in 1:count
        light = i
        # A heavy word that has given too much is filled at once if the sweep has passed it.
        while light <= i && heavy <= count && (mass = unsafe_load(masses, light)) < 1
            threshold = unsafe_trunc(UInt32, mass * 2.0^32)
            unsafe_store!(buckets, Bucket(threshold, (heavy - 1) % Int32), light)
            left = unsafe_load(masses, heavy) - (1 - mass)
            unsafe_store!(masses, left, heavy)
            left < 1 || break
            light, heavy = heavy, next_heavy(heavy + 1)
        end
    end
    return nothing
end

"A number from 0 up to `n`, from the upper half of `bits`."
below(n::Int, bits::Int)::Int = ((bits >>> 32) * n) >>> 32

function draw(buckets::Ptr{Bucket}, count::Int, bits::Int)::Int
    id = below(count, bits)
    bucket = unsafe_load(buckets, id + 1)
    return ifelse(bits % UInt32 < bucket.threshold, id, Int(bucket.alias))
end
