# Splitting UTF-8 text at spaces and control characters, and finding each word's id.

"A word's first eight bytes tell it from all others, unless it is longer. No word has length 0."
struct Slot
    head::UInt64
    length::Int32
    id::Int32
end

"A hash table of words. `spellings` holds each in turn, with a line feed after it."
struct Lexicon
    slots::Ptr{Slot}
    "A power of two."
    capacity::Int
    spellings::Ptr{UInt8}
    "Where each word starts in `spellings`, and then where the next would."
    starts::Ptr{Int}
    counts::Ptr{Int}
    size::Ptr{Int}
    "Words of more bytes than this are skipped."
    longest::Int
end

"The bytes, up to 8, before the first space or control character of `eight`."
function word_bytes(eight::UInt64)::Int
    printing = ((eight & 0x7f7f7f7f7f7f7f7f) + 0x5f5f5f5f5f5f5f5f) | eight
    return trailing_zeros(~printing & 0x8080808080808080) >> 3
end

"The length, head and hash of the word at `text`."
@inline function measure(text::Ptr{UInt8})::Tuple{Int, UInt64, Int}
    length, head, hash = 0, UInt64(0), 0
    while true
        eight = ltoh(unsafe_load(Ptr{UInt64}(text + length)))
        bytes = word_bytes(eight)
        eight &= (UInt64(1) << unsigned(8bytes)) - 1
        head = ifelse(length == 0, eight, head)
        length, hash = length + bytes, mix(hash, eight % Int)
        bytes < 8 && return length, head, hash
    end
end

function is_spelled(lexicon::Lexicon, slot::Slot, word::Ptr{UInt8})::Bool
    known = lexicon.spellings + unsafe_load(lexicon.starts, slot.id + 1)
    return 0 == @ccall memcmp(known::Ptr{UInt8}, word::Ptr{UInt8}, slot.length::Csize_t)::Cint
end

function append_word!(lexicon::Lexicon, word::Ptr{UInt8}, length::Int)::Int32
    id = unsafe_load(lexicon.size)
    start = unsafe_load(lexicon.starts, id + 1)
    unsafe_copyto!(lexicon.spellings + start, word, length)
    unsafe_store!(lexicon.spellings + start + length, UInt8('\n'))
    unsafe_store!(lexicon.starts, start + length + 1, id + 2)
    unsafe_store!(lexicon.size, id + 1)
    return id % Int32
end

"A word's id. An unknown word is added if `learns`, and otherwise gives -1."
@inline function find!(
    lexicon::Lexicon,
    word::Ptr{UInt8},
    (length, head, hash)::Tuple{Int, UInt64, Int},
    learns::Bool,
)::Int32
    while true
        index = (hash & (lexicon.capacity - 1)) + 1
        slot = unsafe_load(lexicon.slots, index)
        if slot.head == head && slot.length == length
            (length <= 8 || is_spelled(lexicon, slot, word)) && return slot.id
        elseif slot.length == 0
            learns || return -1
            id = append_word!(lexicon, word, length)
            unsafe_store!(lexicon.slots, Slot(head, length % Int32, id), index)
            return id
        end
        hash += 1
    end
end

"""
Write the ids of the known words in `bytes` of text, and its line ends, and return how many those are.
Eight spaces must follow the text. With `learns`, every word is added and counted, and the lexicon
must have room for that.
"""
function scan!(ids::Ptr{Int32}, lexicon::Lexicon, text::Ptr{UInt8}, bytes::Int, learns::Bool)::Int
    count, stop = 0, text + bytes
    while text < stop
        measures = measure(text)
        length = measures[1]
        if 0 < length <= lexicon.longest && (id = find!(lexicon, text, measures, learns)) >= 0
            unsafe_store!(ids, id, count += 1)
            learns && unsafe_store!(lexicon.counts, unsafe_load(lexicon.counts, id + 1) + 1, id + 1)
        end
        UInt8('\n') <= unsafe_load(text + length) <= UInt8('\r') &&
            unsafe_store!(ids, LINE_END, count += 1)
        text += length + 1
    end
    return count
end
