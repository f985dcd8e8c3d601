# The second tier. A plan starts on the interpreter, which needs no compiling. Once it has run for a
# while, it pauses between two steps to compile its costliest loops. Results don't change.

"The estimated nanoseconds of steps after which a plan's loops are compiled."
const HOT_NANOSECONDS = 50_000_000

"The most loops that are compiled for one plan, which bounds the pause, and for the process."
const MOST_NEW_LOOPS, MOST_LOOPS = 64, 4096

"The address of each function that has been compiled, by its text. Code is never freed."
const COMPILED_LOOPS = Dict{String, Int}()
const COMPILER_LOCK = Threads.SpinLock()

is_due(plan::Plan)::Bool = plan.heat[] >= HOT_NANOSECONDS

function warm!(plan::Plan, steps::Int)::Nothing
    plan.heat[] >= 0 && Threads.atomic_add!(plan.heat, round(Int, min(steps * plan.cost, 1.0e12)))
    return nothing
end

"Add the maps that a kernel runs, each with how often, to `maps`."
push_maps!(maps::Vector{Pair{Map, Int}}, @nospecialize(::Kernel), ::Int) = maps
push_maps!(maps::Vector{Pair{Map, Int}}, @nospecialize(kernel::Map), n::Int) = push!(
    maps,
    kernel => n,
)

function push_maps!(maps::Vector{Pair{Map, Int}}, plan::Plan, times::Int)
    for lane in plan.lanes, job in lane, call in job.calls
        call.from == 0 && push_maps!(maps, call.kernel, times)
    end
    return plan.solo === nothing ? maps : push_maps!(maps, plan.solo, times)
end

"A map's words, with a call in place of each of its `loops` that has been compiled."
function compiled_words(ops::Vector{MicroOp}, loops::Vector{Pair{UnitRange{Int}, LoopText}})
    words, next = Word[], 1
    for (range, (; text, operands)) in loops
        haskey(COMPILED_LOOPS, text) || continue
        push_words!(words, ops, next:(first(range) - 1))
        push!(words, Word(COMPILED, length(operands) + 1, true, 0, COMPILED_LOOPS[text]))
        foreach(operand -> push!(words, Word(operand)), operands)
        next = last(range) + 1
    end
    push_words!(words, ops, next:length(ops))
    return words
end

"The loops of a plan's costliest maps, and the functions among them that are still to be compiled."
function write_loops(plan::Plan, declarations::Set{String})
    maps = push_maps!(Pair{Map, Int}[], plan, 1)
    # An interpreted operation costs about as much to start as to run on 100 elements.
    work((kernel, times)) = times * length(kernel.ops) * (kernel.rows * kernel.columns + 100.0)
    chosen = sort!(maps; by = work, rev = true, alg = MergeSort)[1:min(end, 16MOST_NEW_LOOPS)]
    loops, new = Pair{Map, Vector{Pair{UnitRange{Int}, LoopText}}}[], String[]
    room = min(MOST_NEW_LOOPS, MOST_LOOPS - length(COMPILED_LOOPS))
    for (kernel, _) in chosen
        push!(loops, kernel => [])
        for range in first(loop_ranges(kernel), MOST_NEW_LOOPS)
            loop = LoopText(kernel, range, declarations)
            push!(loops[end].second, range => loop)
            is_new = !haskey(COMPILED_LOOPS, loop.text) && !(loop.text in new)
            is_new && length(new) < room && push!(new, loop.text)
        end
    end
    return loops, new
end

"Compile a plan's loops, unless another thread is compiling. Other threads may be running the plan."
@noinline function compile_loops!(plan::Plan)::Nothing
    trylock(COMPILER_LOCK) || return nothing
    try
        # Compiling twice would replace words that another thread is running.
        Threads.atomic_xchg!(plan.heat, typemin(Int)) >= 0 || return nothing
        can_compile() && get(ENV, "HOTLOOP_CODEGEN", "1") != "0" || return nothing
        declarations = Set{String}()
        loops, new = write_loops(plan, declarations)
        names = String["loop$(length(COMPILED_LOOPS) + i)" for i in eachindex(new)]
        definitions = String["define void @$name$text" for (name, text) in zip(names, new)]
        text = join(String[collect(declarations); definitions], "\n")
        isempty(new) || merge!(COMPILED_LOOPS, Dict(zip(new, machine_code(text, names))))
        for (kernel, own) in loops
            words = compiled_words(kernel.ops, own)
            @atomic :release kernel.words = words
        end
    catch
        # The interpreter gives the same results, so a failure costs only speed. The tests see it.
        IR.verifies_passes() && rethrow()
    finally
        unlock(COMPILER_LOCK)
    end
    return nothing
end
