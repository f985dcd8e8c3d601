# A binary min-heap, which Julia's standard library lacks.

"Entries `(key, index)`. The first has the least key, and among equal keys the least index."
const Heap = Vector{Tuple{Float64, Int}}

function heap_push!(heap::Heap, key::Float64, index::Int)::Nothing
    at = length(push!(heap, (key, index)))
    while at > 1 && heap[at] < heap[at ÷ 2]
        heap[at], heap[at ÷ 2] = heap[at ÷ 2], heap[at]
        at ÷= 2
    end
    return nothing
end

"Remove the first entry, and return its index."
function heap_pop!(heap::Heap)::Int
    index, at = heap[1][2], 1
    heap[1] = heap[end]
    pop!(heap)
    while 2at <= length(heap)
        child = 2at < length(heap) && heap[2at + 1] < heap[2at] ? 2at + 1 : 2at
        heap[child] < heap[at] || break
        heap[at], heap[child] = heap[child], heap[at]
        at = child
    end
    return index
end
