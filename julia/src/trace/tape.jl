# The tape: a flat list of the operations that a function has done to traced values.
#
# A loss that is written one example at a time does the same few operations thousands of times. So
# an operation adds only a small entry here, and no node to the graph. `lower.jl` makes the nodes
# later, when it can see which entries are alike.

"An entry's place on the tape."
const Id = Int32

"""
An operation with its settings, on operands of given types and shapes. `build(nodes)` makes its
node, and must depend on nothing but the name, the settings and those nodes.
"""
struct Recipe
    name::Symbol
    settings::Vector{Int}
    build::Any
    "The result's type and shape, as an index into the trace's `kinds`."
    kind::Int32
    """
    Empty, if `build` takes a node for each operand. Otherwise it takes a batch for each run of
    operands, and these are the runs' lengths.
    """
    runs::Vector{Int}
end

# In place of a recipe's number: a node of the graph, a constant number, or a constant array.
const NODE, NUMBER, ARRAY = Int32(-1), Int32(-2), Int32(-3)

"""
One value. `data` is where its `count` operands start in the trace's `operands`. An entry with no
recipe has there a number's bits, or an index into the trace's `sources` or `arrays`.
"""
struct Entry
    recipe::Int32
    kind::Int32
    count::Int32
    data::Int
end

"What one compilation has recorded so far."
Base.@kwdef mutable struct Trace
    graph::IR.Graph
    entries::Vector{Entry} = Entry[]
    operands::Vector{Id} = Id[]
    recipes::Vector{Recipe} = Recipe[]
    recipe_numbers::Dict{Words, Int32} = Dict{Words, Int32}()
    # The first five are the numbers of `IR.ELEMENT_TYPES`.
    kinds::Vector{IR.ArrayType} = IR.ArrayType[(type, Int[]) for type in IR.ELEMENT_TYPES]
    kind_numbers::Dict{Words, Int32} = Dict{Words, Int32}()
    # A traced value for each kind and rank. Copying one is quicker than working out its type.
    prototypes::Dict{Int, Any} = Dict{Int, Any}()
    # Copies of constant arrays, and the entry that each large one was last given.
    arrays::Vector{Array} = Array[]
    captured::IdDict{Any, Id} = IdDict{Any, Id}()
    # For each ordinary array that is read at traced ids: its entry, and the number of reads.
    tables::IdDict{Any, Tuple{Id, Int}} = IdDict{Any, Tuple{Id, Int}}()
    key::Words = Words(Int[])

    # The nodes made so far. An entry's value is column `column[id]` of the batch
    # `sources[source[id]]`, or all of that node if the column is 0. Its source is 0 until it is
    # lowered.
    sources::Vector{Node} = Node[]
    source::Vector{Int32} = Int32[]
    column::Vector{Int32} = Int32[]
    array_nodes::Dict{Id, Node} = Dict{Id, Node}()
    # What the lowering under way knows of each entry. It holds where `visit` is `visits`.
    visits::Int32 = 0
    visit::Vector{Int32} = Int32[]
    uses::Vector{Int32} = Int32[]
    scratch::Vector{Int32} = Int32[]
    # How many operations have been lowered, and the most that may be.
    lowered::Int = 0
    limit::Int = MAX_OPERATIONS
    # Backtraces at some entries, so that an error about size can name a line.
    samples::Vector{Pair{Id, Any}} = Pair{Id, Any}[]

    checks::Vector{Pair{Id, String}} = Pair{Id, String}[]
    index_messages::Dict{Int, String} = Dict{Int, String}()
    # The flags of the `when` blocks that are open.
    conditions::Vector{Id} = Id[]
    # Which of `:broadcast`, `:loop` and `:gradient` enclose what is being traced, outermost first.
    scopes::Vector{Symbol} = Symbol[]
    # Where the body of each open loop starts on the tape.
    bodies::Vector{Id} = Id[]
    # The entry that was last converted, the tape's length then, and how often since.
    conversions::Tuple{Id, Int, Int} = (Id(0), 0, 0)
    # The types of the functions that can't be broadcast over all elements at once.
    one_by_one::Base.IdSet{Any} = Base.IdSet{Any}()
end

"The most entries on a tape. They take about 50 bytes each."
const MAX_ENTRIES = 20_000_000

"The most operations in a graph, and in a function that Enzyme gets. Its time grows faster."
const MAX_OPERATIONS, MAX_DIFFERENTIATED = 200_000, 20_000

"""
The call `f(args...)`, to be made later. A closure would have a new type for each function that it
captures, and whatever it is passed to would be compiled again.
"""
struct Call <: Function
    f::Any
    args::Vector{Any}
end
(call::Call)(@nospecialize(more...)) = call.f(call.args..., more...)

"The lists that grow with the tape. The next trace takes them over, unless they are very long."
const LONG_LISTS = (:entries, :operands, :source, :column, :visit, :uses, :scratch)
const SPARE_LISTS = Vector{Any}[]
const SPARE_LISTS_LOCK = ReentrantLock()

"Call `f` with a new trace that records into `graph`."
function tracing(@nospecialize(f), graph::IR.Graph)
    t = Trace(; graph)
    spare = @lock SPARE_LISTS_LOCK (isempty(SPARE_LISTS) ? Any[] : pop!(SPARE_LISTS))
    for (i, list) in enumerate(spare)
        setfield!(t, LONG_LISTS[i], empty!(list))
    end
    try
        return task_local_storage(Call(f, Any[]), :hotloop_trace, t)
    finally
        release!(t)
    end
end

"Traced values may outlive their trace, and should not keep its memory."
function release!(t::Trace)::Nothing
    lists = Any[getfield(t, name) for name in LONG_LISTS]
    @lock SPARE_LISTS_LOCK isempty(SPARE_LISTS) &&
        length(t.entries) < 2^20 &&
        push!(SPARE_LISTS, lists)
    for field in 1:fieldcount(Trace)
        part = getfield(t, field)
        part isa Union{Vector, AbstractDict} && setfield!(t, field, typeof(part)())
    end
    return nothing
end

"Call `f` inside one more of the trace's `scopes`."
function within(@nospecialize(f), scope::Symbol)
    scopes = push!(current_trace().scopes, scope)
    try
        return f()
    finally
        pop!(scopes)
    end
end

is_tracing()::Bool = haskey(task_local_storage(), :hotloop_trace)

function current_trace()::Trace
    t = get(task_local_storage(), :hotloop_trace, nothing)
    t isa Trace && return t
    throw(HotLoopError("A traced value was used outside the function being compiled."))
end

function number_kind(@nospecialize(type::Type))::Int32
    return type === Bool ? 1 : type === Int32 ? 2 : type === Int64 ? 3 : type === Float32 ? 4 : 5
end

"The number of a type and a shape."
function kind_number(t::Trace, type::DataType, dims)::Int32
    words, rank = push!(empty!(t.key.list), number_kind(type)), length(dims)
    while rank > 0 && dims[rank] == 1
        rank -= 1
    end
    rank == 0 && return words[1]
    for axis in 1:rank
        push!(words, dims[axis])
    end
    found = get(t.kind_numbers, t.key, Int32(0))
    found == 0 || return found
    push!(t.kinds, (type, words[2:end]))
    return t.kind_numbers[Words(copy(words))] = length(t.kinds)
end

kind_of(t::Trace, id::Id)::IR.ArrayType = t.kinds[t.entries[id].kind]
type_of(t::Trace, id::Id)::DataType = kind_of(t, id)[1]
dims_of(t::Trace, id::Id)::Shape = kind_of(t, id)[2]
is_float(t::Trace, id::Id)::Bool = type_of(t, id) === Float32 || type_of(t, id) === Float64
recipe_of(t::Trace, id::Id)::Recipe = t.recipes[t.entries[id].recipe]
is_constant(t::Trace, id::Id)::Bool = t.entries[id].recipe < NODE
is_named(t::Trace, id::Id, name::Symbol)::Bool = t.entries[id].recipe > 0 &&
    recipe_of(t, id).name === name

@inline function operands_of(t::Trace, id::Id)
    entry = t.entries[id]
    return view(t.operands, entry.count == 0 ? (1:0) : (entry.data + 1):(entry.data + entry.count))
end

function push_entry!(t::Trace, entry::Entry)::Id
    id = length(push!(t.entries, entry)) % Id
    id & (id < 2^17 ? 2^12 - 1 : 2^18 - 1) == 0 && take_sample!(t, id)
    return id
end

@noinline function take_sample!(t::Trace, id::Id)::Nothing
    if id > MAX_ENTRIES
        limit = "The function does over $(MAX_ENTRIES ÷ 10^6) million operations on traced values."
        throw(HotLoopError("$limit $LOOP_ADVICE"))
    end
    push!(t.samples, id => backtrace())
    return nothing
end

const LOOP_ADVICE = "Write a loop whose passes feed each other with `scan`, and the rest with " *
    "whole arrays."

"An entry for a node of the graph."
function push_node!(t::Trace, node::Node)::Id
    node.graph === t.graph || throw(HotLoopError(IR.FOREIGN_VALUE))
    kind = kind_number(t, node.type, node.dims)
    return push_entry!(t, Entry(NODE, kind, 0, length(push!(t.sources, node))))
end

bits_of(x::AbstractFloat)::Int = reinterpret(Int64, Float64(x))
bits_of(x::Integer)::Int = Int64(x)
from_bits(::Type{T}, bits::Int) where {T} = T(
    T <: AbstractFloat ? reinterpret(Float64, bits) : bits,
)

"An entry for a constant, whose type is among `IR.ELEMENT_TYPES`."
function push_number!(t::Trace, x::T)::Id where {T <: Real}
    return push_entry!(t, Entry(NUMBER, number_kind(T), 0, bits_of(x)))
end

"An entry for a constant array, which nothing may change afterwards."
function push_array!(t::Trace, x::Array{T})::Id where {T}
    length(x) == 1 && return push_number!(t, x[1])
    kind = kind_number(t, T, size(x))
    return push_entry!(t, Entry(ARRAY, kind, 0, length(push!(t.arrays, x))))
end

"Build a recipe once, on inputs of its own, which checks it and gives its result's shape."
@noinline function new_recipe!(
    t::Trace,
    @nospecialize(build),
    name::Symbol,
    settings::Vector{Int},
    operands::Vector{Id},
    runs::Vector{Int},
)::Int32
    key, graph = Words(copy(t.key.list)), IR.Graph()
    inputs = Node[
        IR.input(
            graph,
            type_of(t, operands[run[1]]),
            parameter_dims(t, operands[run[1]], runs, run),
        )
        for run in run_ranges(runs, length(operands))
    ]
    node = built(build, inputs, 1)
    push!(t.recipes, Recipe(name, settings, build, kind_number(t, node.type, node.dims), runs))
    return t.recipe_numbers[key] = length(t.recipes)
end

"Call a recipe's `build`, for `count` instances at once. Some choose their form by that."
built(@nospecialize(build), nodes::Vector{Node}, ::Int)::Node = build(nodes)

"For each node that a recipe's `build` takes, which of the `count` operands make it."
function run_ranges(runs::Vector{Int}, count::Int)::Vector{UnitRange{Int}}
    isempty(runs) && return UnitRange{Int}[i:i for i in 1:count]
    return UnitRange{Int}[(stop - run + 1):stop for (run, stop) in zip(runs, cumsum(runs))]
end

function parameter_dims(t::Trace, operand::Id, runs::Vector{Int}, run::UnitRange{Int})::Shape
    return isempty(runs) ? dims_of(t, operand) : [prod(dims_of(t, operand)), length(run)]
end

const NONE = Int[]

const Operands = Union{Vector{Id}, NTuple{1, Id}, NTuple{2, Id}, NTuple{3, Id}}

"The entry for an operation, which is not on the tape yet."
Base.@nospecializeinfer function new_entry!(
    @nospecialize(build),
    t::Trace,
    name::Symbol,
    settings::Vector{Int},
    operands::Operands,
    runs::Vector{Int},
)::Entry
    words, start = push!(empty!(t.key.list), objectid(name) % Int), length(t.operands)
    push!(words, length(settings))
    for setting in settings
        push!(words, setting)
    end
    for id in operands
        push!(words, t.entries[id].kind)
        push!(t.operands, id)
    end
    recipe = get(t.recipe_numbers, t.key, Int32(0))
    if recipe == 0
        recipe = new_recipe!(t, build, name, copy(settings), t.operands[(start + 1):end], runs)
    end
    return Entry(recipe, t.recipes[recipe].kind, length(operands), start)
end

"Record the operation `build` on `operands`, a tuple or vector of ids. See [`Recipe`](@ref)."
@inline function record!(
    build,
    t::Trace,
    name::Symbol,
    settings::Vector{Int},
    operands::Operands,
)::Id
    return push_entry!(t, new_entry!(build, t, name, settings, operands, NONE))
end
