# Errors in the user's terms. Julia's own speak of traced types, and often come from deep inside a
# library, so this finds the user's line and what that line called.

const Frame = Base.StackTraces.StackFrame

const SOURCE_FOLDERS = [dirname(@__DIR__), joinpath(dirname(dirname(@__DIR__)), "ext")]

"Whether a frame runs HotLoop's code, Base's or the standard library's."
function is_library(frame::Frame)::Bool
    file = String(frame.file)
    isabspath(file) &&
        return any(x -> startswith(file, x * "/"), SOURCE_FOLDERS) ||
            occursin(r"/stdlib/v\d|/share/julia/", file)
    base = joinpath(Sys.BINDIR, Base.DATAROOTDIR, "julia", "base")
    return isfile(joinpath(base, file)) || isempty(file)
end

"The frames of the function being traced, the innermost first."
function traced_frames(@nospecialize(backtrace))::Vector{Frame}
    frames = filter!(frame -> frame.line > 0, stacktrace(backtrace))
    stop = findfirst(frame -> frame.func === :call_traced, frames)
    return stop === nothing ? frames : frames[1:stop]
end

function place_of(frame::Frame)::String
    file = chopprefix(String(frame.file), "./")
    lines = isfile(file) ? readlines(file) : String[]
    text = frame.line in eachindex(lines) ? ", `$(strip(lines[frame.line]))`" : ""
    return "$file:$(frame.line)$text"
end

"Starts the part of a message that names the user's files and quotes their lines."
const PLACE = "\n  at "

"The user's innermost lines in a backtrace, to end a message with."
function places_in(@nospecialize(backtrace))::String
    places = unique!(String[place_of(x) for x in traced_frames(backtrace) if !is_library(x)])
    return join(String[PLACE * place for place in first(places, 3)])
end

"The library function that the user's innermost line called, or `nothing` if it called none."
function callee_in(@nospecialize(backtrace))::Union{Symbol, Nothing}
    inner = Iterators.takewhile(is_library, traced_frames(backtrace))
    names = Symbol[x.func for x in inner if x.func !== Symbol("macro expansion")]
    return isempty(names) ? nothing : names[end]
end

const UNKNOWN = "a traced value is not known until the function runs"
const SUPPORTED = "Write it with the operations that docs/guides/julia.md lists."

is_write(callee::Symbol)::Bool = endswith(String(callee), "!") || callee === :dotview

"Why the value of a traced flag was needed."
function explain_test(callee::Union{Symbol, Nothing})::String
    if callee === nothing
        return "`if`, `while`, `&&`, `||` and `?:` need the value of their test, but $UNKNOWN. " *
            "Use `ifelse`, `&`, `|` or `when`, or `check` for an assertion."
    elseif callee in (:Colon, :range, :UnitRange, :oneto)
        return "The length of a range can't be traced: sizes are fixed when compiling, and " *
            "$UNKNOWN. For `n` elements from a traced `start`, write `start .+ (0:(n - 1))`."
    end
    return "`$callee` tests the values that it is given, but $UNKNOWN. $SUPPORTED"
end

"Why a traced value could not become a `type`."
function explain_conversion(callee::Union{Symbol, Nothing}, @nospecialize(type))::String
    if callee === nothing || callee === :convert
        return "A variable, field or result that is declared as `$type` can't hold a traced " *
            "value. Remove the declaration: write `total = 0f0` for `total::Float32 = 0`."
    elseif callee === :setproperty!
        return "A field that is declared as `$type` can't hold a traced value. Remove its type."
    elseif is_write(callee) || (callee in (:getindex, :collect) && type <: AbstractFloat)
        return "An ordinary array of $type, such as `zeros(n)` or `$type[…]`, can't hold a " *
            "traced number. Leave the type out, or make an array to fill in place with " *
            "`zeros(eltype(x), n)` for a traced `x`."
    end
    return "`$callee` needs an ordinary $type, but $UNKNOWN. $SUPPORTED"
end

holds_traced(@nospecialize(x))::Bool = x isa Traced || (x isa AbstractArray && is_symbolic(x))

untraced_type(@nospecialize(x)) = Core.Typeof(x)
untraced_type(::TracedNumber{T}) where {T} = T
untraced_type(::TracedArray{T, N}) where {T, N} = Array{T, N}
untraced_type(::Array{<:TracedNumber{T}, N}) where {T, N} = Array{T, N}

"Why no method of `f` takes `args`, of which some are traced."
function explain_call(@nospecialize(f), args::Vector{Any}, callee::Union{Symbol, Nothing})::String
    f === Core.kwcall && return explain_call(args[2], args[3:end], callee)
    f === convert && return explain_conversion(callee, args[1])
    types = Any[untraced_type(x) for x in args]
    method = hasmethod(f, Tuple(types)) ? which(f, Tuple(types)) : nothing
    if method === nothing || is_library(Frame(method.name, method.file, method.line))
        call = "`$(something(callee, f))`"
        callee === nothing && (call = "`$f($(join(types, ", ")))`")
        return "$call can't be traced with these arguments or keywords. $SUPPORTED"
    end
    declared = Base.unwrap_unionall(method.sig).parameters[2:end]
    fits(i::Int) = Base.isvarargtype(declared[i]) ||
        args[i] isa Base.rewrap_unionall(declared[i], method.sig)
    place = findfirst(!fits, 1:min(length(declared), length(args)))
    if place === nothing
        problem = "`$f` needs arguments of one element type, and only some of these are traced"
        return "$problem. Give each its own type parameter.$PLACE$(method.file):$(method.line)"
    end
    name, x = Base.method_argnames(method)[place + 1], args[place]
    wider = x isa AbstractArray ?
        "$(get(["AbstractVector", "AbstractMatrix"], ndims(x), "AbstractArray")){<:Real}" :
        "Real"
    return "`$f` declares `$name::$(declared[place])`, which no traced value is. Let it take any " *
        "`$wider`.$PLACE$(method.file):$(method.line)"
end

"What an error means, if tracing caused it."
function explanation(@nospecialize(error), @nospecialize(backtrace))::Union{String, Nothing}
    if error isa HotLoopError
        return occursin(PLACE, error.message) ? nothing : error.message
    elseif error isa InPlaceChange
        callee = callee_in(backtrace)
        callee === nothing ||
            is_write(callee) ||
            return "`$callee` can't be traced, since it works in place. $SUPPORTED"
        return "A traced array can't be changed in place. Make a new one: write `x = x .+ y` for " *
            "`x .+= y`, and use `scatter` or `scatter_add` to set columns. " *
            "`zeros(eltype(x), n)` makes an array that can be changed."
    elseif error isa TypeError && error.got isa Traced
        callee = callee_in(backtrace)
        # The compiler may turn a test into an assertion, so `error.func` doesn't tell them apart.
        is_stored = callee !== nothing && (callee === :convert || is_write(callee))
        is_test = error.expected === Bool && !is_stored
        return is_test ? explain_test(callee) : explain_conversion(callee, error.expected)
    elseif error isa MethodError && any(holds_traced, error.args)
        return explain_call(error.f, Any[error.args...], callee_in(backtrace))
    elseif error isa ArgumentError && occursin("traced ", error.msg)
        return "`$(callee_in(backtrace))` can't take this traced value. $SUPPORTED"
    end
    return nothing
end

@noinline function call_traced(@nospecialize(step), args::Vector{Any})
    try
        return step(args...)
    catch error
        backtrace = catch_backtrace()
        message = Base.invokelatest(explanation, error, backtrace)
        message === nothing && rethrow()
        # Julia then shows this error alone, with the backtrace of the one that it explains.
        rethrow(HotLoopError(message * Base.invokelatest(places_in, backtrace)))
    end
end
