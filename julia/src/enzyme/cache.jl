# Derivatives on disk. An entry is a header line, with the format's version and a checksum, and then
# the text. Entries appear by an atomic rename, so any number of processes can share the folder.

const CACHE_HEADER = "// hotloop derivative 1 "

"The most disk that the entries take. A small model's derivative has some tens of kilobytes."
const CACHE_BYTES = 64 * 2^20

# Given a `String`, Julia 1.12's `sha256` takes quadratic time: its check for aliasing hashes the
# whole string for each block of 64 bytes.
hex_digest(text::String)::String = bytes2hex(sha256(Vector{UInt8}(text)))

function cache_path(request::String)::String
    key = hex_digest(join([ENZYME_VERSION, ENZYME_PIPELINE, request], '\n'))
    return joinpath(cache_folder(), "derivatives", key * ".mlir")
end

"The checksum covers the file's name too, so an entry under another's name counts as damaged."
entry_header(path::String, text::String)::String = CACHE_HEADER * hex_digest(basename(path) * text)

is_file_error(error)::Bool = error isa SystemError || error isa Base.IOError

"The cached derivative, or `nothing` if it is missing or damaged."
function read_entry(path::String)::Union{String, Nothing}
    try
        isfile(path) || return nothing
        header, text = open(io -> (readline(io), read(io, String)), path)
        header == entry_header(path, text) || return nothing
        # The time of an entry's last use. In a read-only cache this fails, and no harm is done.
        ccall(:utimes, Cint, (Cstring, Ptr{Cvoid}), path, C_NULL)
        return text
    catch error
        is_file_error(error) || rethrow()
        return nothing
    end
end

"Store a derivative if the folder allows it. A full or read-only cache only costs time."
function write_entry(path::String, text::String)::Nothing
    partial = "$path.$(getpid()).$(time_ns()).partial"
    try
        mkpath(dirname(path))
        write(partial, entry_header(path, text), '\n', text)
        ccall(:rename, Cint, (Cstring, Cstring), partial, path)
    catch error
        is_file_error(error) || rethrow()
    finally
        ccall(:unlink, Cint, (Cstring,), partial)
    end
    return nothing
end

"Remove the entries that were used longest ago, until the rest take at most `limit` bytes."
function trim_entries(folder::String, limit::Int = CACHE_BYTES)::Nothing
    try
        paths = filter!(contains(r"\.(mlir|partial)$"), readdir(folder; join = true, sort = false))
        # A file that another process has just removed has a size of 0.
        facts = map(stat, paths)
        for i in sortperm(map(mtime, facts); rev = true)
            limit -= max(filesize(facts[i]), 512facts[i].blocks)
            limit < 0 && ccall(:unlink, Cint, (Cstring,), paths[i])
        end
    catch error
        is_file_error(error) || rethrow()
    end
    return nothing
end

"What Enzyme makes of each module. One child process serves all that are not cached."
function derived_modules(requests::Vector{String})::Vector{String}
    paths = String[cache_path(request) for request in requests]
    texts = Union{String, Nothing}[read_entry(path) for path in paths]
    absent = findall(isnothing, texts)
    if !isempty(absent)
        for (i, text) in zip(absent, run_enzyme(requests[absent]))
            write_entry(paths[i], text)
            texts[i] = text
        end
        trim_entries(dirname(paths[1]))
    end
    return texts
end
