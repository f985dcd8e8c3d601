# The cheap elementwise operations as LLVM's IR. Each takes the same steps as its vector form in
# `kernels/elementwise.jl`, so the interpreter and the machine code give the same bits.

"The text of a function being written, and the intrinsics that it needs declared."
struct Writer
    io::IOBuffer
    count::Base.RefValue{Int}
    declarations::Set{String}
end

"A vector of the IR. Bools are `i1`, and become bytes only in memory."
struct Value
    name::String
    type::DataType
    lanes::Int
end

element_name(type::DataType)::String = type === Bool ? "i1" : llvm_name(type)
vector_name(type::DataType, lanes::Int)::String = "<$lanes x $(element_name(type))>"
typed(x::Value)::String = "$(vector_name(x.type, x.lanes)) $(x.name)"

fresh_name!(w::Writer)::String = "%v$(w.count[] += 1)"

"Write an instruction, and return the name of its result."
function write!(w::Writer, instruction::String)::String
    name = fresh_name!(w)
    println(w.io, name, " = ", instruction)
    return name
end

"Write an instruction whose result has the lanes of `x`."
function like!(w::Writer, x::Value, instruction::String, type::DataType = x.type)::Value
    return Value(write!(w, instruction), type, x.lanes)
end

"A constant with the type and the lanes of `x`."
function splat(x::Value, number::Union{Int, Float64})::Value
    bits = x.type <: Float ? "0x" * string(reinterpret(UInt64, Float64(number)); base = 16) : number
    elements = join(fill("$(element_name(x.type)) $bits", x.lanes), ", ")
    return Value("<$elements>", x.type, x.lanes)
end

"The instructions for floats and for integers."
const INSTRUCTIONS = Dict(
    :add => ("fadd", "add"),
    :subtract => ("fsub", "sub"),
    :multiply => ("fmul", "mul"),
    :divide => ("fdiv", ""),
    :and => ("", "and"),
    :or => ("", "or"),
    :xor => ("", "xor"),
    :equal => ("fcmp oeq", "icmp eq"),
    :unequal => ("fcmp une", "icmp ne"),
    :less => ("fcmp olt", "icmp slt"),
    :less_equal => ("fcmp ole", "icmp sle"),
)

const INTRINSICS = Dict(:sqrt => "sqrt", :floor => "floor", :round => "rint")

function binary!(w::Writer, op::Symbol, x::Value, y::Value)::Value
    name = INSTRUCTIONS[op][x.type <: Float ? 1 : 2]
    return like!(w, x, "$name $(typed(x)), $(y.name)", op in IR.COMPARISONS ? Bool : x.type)
end

function intrinsic!(w::Writer, name::String, args::Vector{Value})::Value
    type = vector_name(args[1].type, args[1].lanes)
    callee = "$type @llvm.$name.$(overload(args[1].lanes, args[1].type))"
    push!(w.declarations, "declare $callee($(join(fill(type, length(args)), ", ")))")
    return like!(w, args[1], "call $callee($(join(map(typed, args), ", ")))")
end

function select!(w::Writer, mask::Value, yes::Value, no::Value)::Value
    return like!(w, yes, "select $(typed(mask)), $(typed(yes)), $(typed(no))")
end

"Whether the kernels round a multiply-add once. They may be compiled for an older processor."
@noinline function fuses_products(x::Float32 = Base.inferencebarrier(1 + 2.0f0^-12)::Float32)::Bool
    return muladd(Vec{4, Float32}(x), Vec{4, Float32}(x), Vec{4, Float32}(-(x * x)))[1] != 0
end

function muladd!(w::Writer, x::Value, y::Value, z::Value)::Value
    fuses_products() && return intrinsic!(w, "fma", [x, y, z])
    return binary!(w, :add, binary!(w, :multiply, x, y), z)
end

function cast!(w::Writer, x::Value, type::DataType)::Value
    name = cast_name(x.type, type)
    cast = like!(w, x, "$name $(typed(x)) to $(vector_name(type, x.lanes))", type)
    return like!(w, cast, "freeze $(typed(cast))")
end

shifted!(w::Writer, x::Value, by::Value)::Value = like!(w, x, "lshr $(typed(x)), $(by.name)")

function mix!(w::Writer, key::Value, index::Value)::Value
    next = binary!(w, :add, index, splat(key, 1))
    z = binary!(w, :add, key, binary!(w, :multiply, next, splat(key, IR.GOLDEN)))
    for (shift, factor) in ((30, IR.MIX_FIRST), (27, IR.MIX_SECOND), (31, 1))
        z = binary!(w, :xor, z, shifted!(w, z, splat(z, shift)))
        z = binary!(w, :multiply, z, splat(z, factor))
    end
    return z
end

const COMPILED_OPERATIONS = Set{Symbol}([
    keys(INSTRUCTIONS)...,
    keys(INTRINSICS)...,
    keys(FUSED_FORMS)...,
    :negate, :select, :convert, :shift_right, :mix,
])

"Whether `routine!` can write the routine with this code. The others are bound by their arithmetic."
is_compiled(code::Int)::Bool = ROUTINES[code].op in COMPILED_OPERATIONS

function routine!(w::Writer, routine::Routine, args::Vector{Value})::Value
    op, x = routine.op, args[1]
    times(a::Value, b::Value) = binary!(w, :multiply, a, b)
    haskey(INSTRUCTIONS, op) && return binary!(w, op, x, args[2])
    haskey(INTRINSICS, op) && return intrinsic!(w, INTRINSICS[op], args)
    op === :negate && return binary!(w, :subtract, splat(x, x.type <: Float ? -0.0 : 0), x)
    op === :select && return select!(w, x, args[2], args[3])
    op === :convert && return cast!(w, x, routine.result)
    op === :mix && return mix!(w, x, args[2])
    op === :blend && return muladd!(w, x, args[2], times(args[3], args[4]))
    op === :blend_square && return muladd!(w, x, args[2], times(args[3], times(args[4], args[4])))
    if op === :shift_right
        fits = like!(w, x, "icmp ult $(typed(args[2])), $(splat(x, 8sizeof(x.type)).name)", Bool)
        return select!(w, fits, shifted!(w, x, args[2]), splat(x, 0))
    elseif op === :descend
        below = binary!(w, :add, intrinsic!(w, "sqrt", [args[4]]), args[5])
        return binary!(w, :subtract, x, binary!(w, :divide, times(args[2], args[3]), below))
    end
    op in (:relu, :gate) || error("`$op` has no form in LLVM's IR")
    return select!(w, binary!(w, :less_equal, x, splat(x, 0)), splat(x, 0), args[end])
end

"The lanes `order`, from 0, of `x` followed by `y`."
function shuffle!(w::Writer, x::Value, y::Value, order::Vector{Int})::Value
    mask = "<$(length(order)) x i32> <$(join(String["i32 $i" for i in order], ", "))>"
    return Value(write!(w, "shufflevector $(typed(x)), $(typed(y)), $mask"), x.type, length(order))
end

"A reduction's partial results, and for an extreme, the lanes that have met NaN."
const Partial = Vector{Value}

is_extreme(op::Symbol)::Bool = op === :maximum || op === :minimum

function empty_partial(op::Symbol, type::DataType, lanes::Int)::Partial
    total = splat(Value("", type, lanes), is_extreme(op) ? IR.neutral(op, Float64) : 0.0)
    return is_extreme(op) ? [total, Value("zeroinitializer", Bool, lanes)] : [total]
end

function combine!(w::Writer, op::Symbol, a::Value, b::Value)::Value
    is_extreme(op) || return binary!(w, :add, a, b)
    return select!(w, op === :maximum ? binary!(w, :less, a, b) : binary!(w, :less, b, a), b, a)
end

"One step of `reduce_rows`. `args` may have fewer lanes, at the end of a column."
function absorb!(w::Writer, op::Symbol, partial::Partial, args::Vector{Value})::Partial
    total, lanes = partial[1], args[1].lanes
    neutral, order = empty_partial(op, total.type, lanes)[1], min.(0:(total.lanes - 1), lanes)
    xs = Value[lanes == total.lanes ? x : shuffle!(w, x, neutral, order) for x in args]
    op === :dot && return [muladd!(w, xs[1], xs[2], total)]
    is_extreme(op) || return [combine!(w, op, total, xs[1])]
    nan = binary!(w, :or, partial[2], binary!(w, :unequal, xs[1], xs[1]))
    return [combine!(w, op, total, xs[1]), nan]
end

"The end of `reduce_rows`, as a vector of one lane."
function fold!(w::Writer, op::Symbol, partial::Partial)::Value
    x = partial[1]
    while x.lanes > 1
        low = collect(0:(x.lanes ÷ 2 - 1))
        x = combine!(w, op, shuffle!(w, x, x, low), shuffle!(w, x, x, low .+ length(low)))
    end
    is_extreme(op) || return x
    bits = "i$(partial[2].lanes)"
    any_nan = write!(w, "icmp ne $bits $(write!(w, "bitcast $(typed(partial[2])) to $bits")), 0")
    return like!(w, x, "select i1 $any_nan, $(typed(splat(x, NaN))), $(typed(x))")
end
