"Test-only stand-in: in a pattern, `x_` captures anything, `x_T` a `T`, and a last `x__` the rest."
module MacroTools

isexpr(x, heads...) = x isa Expr && (isempty(heads) || x.head in heads)

hole(pattern) = pattern isa Symbol ? match(r"^([a-z]+)_(_|[A-Z]\w*)?$", string(pattern)) : nothing
arguments(ex::Expr) = filter(argument -> !(argument isa LineNumberNode), ex.args)

function captured(pattern)
    pattern isa Expr && return reduce(vcat, map(captured, pattern.args); init = Symbol[])
    return hole(pattern) === nothing ? Symbol[] : [Symbol(hole(pattern)[1])]
end

function matches!(found, pattern, ex)
    if hole(pattern) !== nothing
        name, type = hole(pattern)
        found[Symbol(name)] = ex
        return type === nothing || ex isa getglobal(Base, Symbol(type))
    end
    pattern isa Expr || return pattern == ex
    isexpr(ex, pattern.head) || return false
    patterns, given = arguments(pattern), arguments(ex)
    rest = isempty(patterns) ? nothing : hole(last(patterns))
    if rest !== nothing && rest[2] == "_"
        length(given) >= length(patterns) - 1 || return false
        found[Symbol(rest[1])] = splice!(given, length(patterns):length(given))
        pop!(patterns)
    end
    return length(patterns) == length(given) && all(matches!.(Ref(found), patterns, given))
end

macro capture(ex, pattern)
    bindings = map(captured(pattern)) do name
        :($(esc(name)) = matched ? found[$(QuoteNode(name))] : nothing)
    end
    return quote
        found = Dict{Symbol, Any}()
        matched = matches!(found, $(QuoteNode(pattern)), $(esc(ex)))
        $(bindings...)
        matched
    end
end

end
