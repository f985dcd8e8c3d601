# Training on a corpus: the program, and the C functions that feed it. None of those can throw.

function skipgram_program(options::Options)::Program
    centers, near = options["size"]::Int, options["neighbours"]::Int
    contexts = near + options["draws"]::Int
    block = (;
        center_ids = spec(Int64, centers),
        context_ids = spec(Int64, contexts),
        weights = spec(Float32, centers, contexts),
        lr = spec(Float32),
    )
    labels = Float32[column <= near for _ in 1:centers, column in 1:contexts]
    program, _ = Tracer.record((; tables = table_specs(options)), block, (;)) do state, step, _
        tables, loss = Models.skipgram_update(state.tables, one_based(step), labels)
        return (; tables), last_step((; loss))
    end
    return program
end

"What one thread trains with. Python allocates it, and mirrors this layout in ctypes."
struct Trainer
    sampler::Corpus.Sampler
    blocks::Corpus.Blocks
    windows::Ptr{Corpus.Window}
    "What `run` takes, with the program's ports bound to the tables, `blocks` and `loss`."
    call::Ptr{Int}
    loss::Ptr{Float32}
    "The sum of the losses that were computed, and their number."
    losses::Ptr{Float64}
    "Another thread sets this to 1 to have the rest of the piece skipped."
    abandoned::Ptr{Int}
end

"Run the program on `steps` blocks, and record the last one's loss. Returns as `train_piece` does."
function take_steps(trainer::Trainer, steps::Int)::Cint
    (; call, losses) = trainer
    unsafe_store!(call, steps, 2)
    unsafe_store!(call, 0, 3)
    while unsafe_load(call, 3) < steps
        run(call) == 0 || return 1
        unsafe_load(call, 4) == 0 || return 2
    end
    unsafe_store!(losses, unsafe_load(losses, 1) + unsafe_load(trainer.loss), 1)
    unsafe_store!(losses, unsafe_load(losses, 2) + 1, 2)
    return 0
end

"Train on a piece. Returns 0, or 1 if there was no memory to work in, or 2 if a check failed."
function train_piece(address::Ptr{Trainer}, piece::Ptr{Corpus.Piece})::Cint
    trainer, status = unsafe_load(address), Ref{Cint}(0)
    (; blocks, windows, sampler) = trainer
    @inline Corpus.make_steps!(blocks, windows, sampler, unsafe_load(piece)) do steps
        GC.safepoint()
        status[] = take_steps(trainer, steps)
        return status[] == 0 && unsafe_load(trainer.abandoned) == 0
    end
    return status[]
end

"`Corpus.scan!`, for Python."
function scan_words(
    ids::Ptr{Int32},
    lexicon::Ptr{Corpus.Lexicon},
    text::Ptr{UInt8},
    bytes::Int,
    learns::Int,
)::Int
    return Corpus.scan!(ids, unsafe_load(lexicon), text, bytes, learns != 0)
end

"The most bytes that `print_rows` writes for a number, with what follows it."
const NUMBER_BYTES = 24

"""
Write a line for each row, of the shortest numbers that read back exactly. Returns the bytes
written.
"""
function print_rows(text::Ptr{UInt8}, values::Ptr{Float32}, rows::Int, dim::Int)::Int
    buffer, position = unsafe_wrap(Vector{UInt8}, text, NUMBER_BYTES * rows * dim), 1
    for row in 0:(rows - 1), i in 1:dim
        position = Base.Ryu.writeshortest(buffer, position, unsafe_load(values, row * dim + i))
        buffer[position] = UInt8(i == dim ? '\n' : ' ')
        position += 1
    end
    return position - 1
end

"The cores that this process may use, without the engine's default limit."
usable_cores()::Int = min(Engine.quota_cores(), Int(ccall(:jl_effective_threads, Cint, ())))

function corpus_exports()::Vector{Pair{String, Ptr{Cvoid}}}
    train = @cfunction(train_piece, Cint, (Ptr{Trainer}, Ptr{Corpus.Piece}))
    scan = @cfunction(scan_words, Int, (Ptr{Int32}, Ptr{Corpus.Lexicon}, Ptr{UInt8}, Int, Int))
    fill = @cfunction(Corpus.fill_buckets!, Cvoid, (Ptr{Corpus.Bucket}, Ptr{Float64}, Int))
    rows = @cfunction(print_rows, Int, (Ptr{UInt8}, Ptr{Float32}, Int, Int))
    return [
        "train_piece" => train,
        "scan_words" => scan,
        "fill_buckets" => fill,
        "print_rows" => rows,
    ]
end
