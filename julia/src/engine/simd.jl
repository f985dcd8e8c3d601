# Explicit vectors. LLVM maps each to the machine's registers, or to several where they are
# narrower.

const Lanes{W, T} = NTuple{W, VecElement{T}}

struct Vec{W, T}
    lanes::Lanes{W, T}
end

const Float = Union{Float32, Float64}
const Whole = Union{Int32, Int64}

llvm_name(::Type{T}) where {T} = T === Float32 ?
    "float" :
    T === Float64 ? "double" : "i$(8sizeof(T))"
llvm_name(W::Int, T::Type) = "<$W x $(llvm_name(T))>"
overload(W::Int, T::Type) = "v$W$(T <: Float ? "f" : "i")$(8sizeof(T))"

"The body of a generated function that runs `code`. Vector arguments are given as `x.lanes`."
function llvm(code::String, result::Type, types::Type, args...; declare::String = "")
    text(T) = T === Nothing ?
        "void" :
        T <: Tuple ?
            llvm_name(fieldcount(T), eltype(T).parameters[1]) :
            T <: Ptr ? POINTER : llvm_name(T)
    parameters = join(("$(text(T)) %a$i" for (i, T) in enumerate(types.parameters)), ", ")
    ending = result === Nothing ? "ret void" : "ret $(text(result)) %r"
    ir = "$declare\ndefine $(text(result)) @entry($parameters) alwaysinline {\n$code\n$ending\n}"
    call = :(Base.llvmcall($((ir, "entry")), $result, $types, $(args...)))
    return Expr(:block, Expr(:meta, :inline), result <: Tuple ? :(Vec($call)) : call)
end

# From Julia 1.12 a Ptr is an LLVM pointer. Before, it is an integer, and pointers have types.
const OPAQUE = VERSION >= v"1.12-"
const POINTER = OPAQUE ? "ptr" : "i64"
pointer_to(type::String) = OPAQUE ? "ptr" : "$type*"
as_pointer(type::String) = OPAQUE ?
    "%p = bitcast ptr %a1 to ptr" :
    "%p = inttoptr i64 %a1 to $type*"

@inline Vec{W, T}(x::Real) where {W, T} = Vec(ntuple(_ -> VecElement(convert(T, x)), Val(W)))
@inline Base.zero(::Type{Vec{W, T}}) where {W, T} = Vec{W, T}(zero(T))
@inline Base.getindex(x::Vec, i::Int) = @inbounds x.lanes[i].value
@inline lane_numbers(::Type{Vec{W, T}}) where {W, T} = Vec(ntuple(
    i -> VecElement(T(i - 1)),
    Val(W),
))

"A lane count that is known to be the whole vector, so that a load or a store needs no mask."
struct AllLanes end

@generated function load(::Type{Vec{W, T}}, p::Ptr{T}, ::AllLanes = AllLanes()) where {W, T}
    v = llvm_name(W, T)
    return llvm(
        "$(as_pointer(v))\n%r = load $v, $(pointer_to(v)) %p, align 1",
        Lanes{W, T},
        Tuple{Ptr{T}},
        :p,
    )
end

@generated function store(p::Ptr{T}, x::Vec{W, T}, ::AllLanes = AllLanes()) where {W, T}
    v = llvm_name(W, T)
    code = "$(as_pointer(v))\nstore $v %a2, $(pointer_to(v)) %p, align 1"
    return llvm(code, Nothing, Tuple{Ptr{T}, Lanes{W, T}}, :p, :(x.lanes))
end

@inline first_lanes(::Val{W}, n::Int) where {W} = lane_numbers(Vec{W, Int32}) <
    Vec{W, Int32}(n % Int32)

function masked_name(action::String, W::Int, T::Type)
    return "@llvm.masked.$action.$(overload(W, T)).p0$(OPAQUE ? "" : overload(W, T))"
end

"The first `n` lanes, then zeros. Memory past them is not touched."
@generated function load(::Type{Vec{W, T}}, p::Ptr{T}, n::Int) where {W, T}
    v, name = llvm_name(W, T), masked_name("load", W, T)
    code = """$(as_pointer(v))
        %m = trunc <$W x i8> %a2 to <$W x i1>
        %r = call $v $name($(pointer_to(v)) %p, i32 1, <$W x i1> %m, $v zeroinitializer)"""
    declare = "declare $v $name($(pointer_to(v)), i32, <$W x i1>, $v)"
    return llvm(
        code,
        Lanes{W, T},
        Tuple{Ptr{T}, Lanes{W, Bool}},
        :p,
        :(first_lanes(Val(W), n).lanes);
        declare,
    )
end

@generated function store(p::Ptr{T}, x::Vec{W, T}, n::Int) where {W, T}
    v, name = llvm_name(W, T), masked_name("store", W, T)
    code = """$(as_pointer(v))
        %m = trunc <$W x i8> %a3 to <$W x i1>
        call void $name($v %a2, $(pointer_to(v)) %p, i32 1, <$W x i1> %m)"""
    declare = "declare void $name($v, $(pointer_to(v)), i32, <$W x i1>)"
    types = Tuple{Ptr{T}, Lanes{W, T}, Lanes{W, Bool}}
    return llvm(code, Nothing, types, :p, :(x.lanes), :(first_lanes(Val(W), n).lanes); declare)
end

"Ask for memory to be brought into a level of the cache."
@generated function prefetch(p::Ptr{UInt8}, ::Val{Level} = Val(1)) where {Level}
    name, type = OPAQUE ? "@llvm.prefetch.p0" : "@llvm.prefetch.p0i8", pointer_to("i8")
    code = "$(as_pointer("i8"))\ncall void $name($type %p, i32 0, i32 $(4 - Level), i32 1)"
    return llvm(
        code,
        Nothing,
        Tuple{Ptr{UInt8}},
        :p;
        declare = "declare void $name($type, i32, i32, i32)",
    )
end

"""
Keep LLVM from unrolling a loop. For AMD's processors it unrolls so far that a kernel runs out of
registers, at half the speed, and takes several times as long to compile.
"""
macro rolled(loop::Expr)
    push!(loop.args[2].args, Expr(:loopinfo, (Symbol("llvm.loop.unroll.disable"),)))
    return esc(loop)
end

"`x`, hidden from LLVM's optimiser, so that address arithmetic stays as it is written."
@generated function opaque(x::Int)
    return llvm("%r = call i64 asm \"\", \"=r,0\"(i64 %a1)", Int, Tuple{Int}, :x)
end

@inline opaque(p::Ptr{T}) where {T} = Ptr{T}(opaque(reinterpret(Int, p)) % UInt)

"Call `f(i, lanes)` for the vectors that cover `n` elements, `i` counting elements from 0."
@inline function each_vector(f::F, ::Val{W}, n::Int) where {F, W}
    i = 0
    @rolled while i + W <= n
        @inline f(i, AllLanes())
        i += W
    end
    i < n && @inline f(i, n - i)
    return nothing
end

for (f, float, whole) in (
        (:+, "fadd", "add"),
        (:-, "fsub", "sub"),
        (:*, "fmul", "mul"),
        (:/, "fdiv", ""),
        (:&, "", "and"),
        (:|, "", "or"),
        (:xor, "", "xor"),
    )
    @eval @generated function Base.$f(x::Vec{W, T}, y::Vec{W, T}) where {W, T}
        code = "%r = $(T <: Float ? $float : $whole) $(llvm_name(W, T)) %a1, %a2"
        return llvm(code, Lanes{W, T}, NTuple{2, Lanes{W, T}}, :(x.lanes), :(y.lanes))
    end
end

# A shift by the type's size or more is undefined.
for (f, name) in ((:<<, "shl"), (:>>, "ashr"), (:>>>, "lshr"))
    @eval @generated function Base.$f(x::Vec{W, T}, y::Vec{W, T}) where {W, T <: Whole}
        code = "%r = $($name) $(llvm_name(W, T)) %a1, %a2"
        return llvm(code, Lanes{W, T}, NTuple{2, Lanes{W, T}}, :(x.lanes), :(y.lanes))
    end
    @eval @inline Base.$f(x::Vec{W, T}, y::Int) where {W, T <: Whole} = $f(x, Vec{W, T}(y))
end

for (f, float, whole) in ((:(==), "oeq", "eq"), (:<, "olt", "slt"), (:<=, "ole", "sle"))
    @eval @generated function Base.$f(x::Vec{W, T}, y::Vec{W, T}) where {W, T}
        test = T <: Float ? "fcmp $($float)" : "icmp $($whole)"
        code = "%m = $test $(llvm_name(W, T)) %a1, %a2\n%r = zext <$W x i1> %m to <$W x i8>"
        return llvm(code, Lanes{W, Bool}, NTuple{2, Lanes{W, T}}, :(x.lanes), :(y.lanes))
    end
end

# Methods for `!=` or `&(::Real, ::Vec)` would invalidate much of Base's compiled code.
@inline differs(x::Vec{W, T}, y::Vec{W, T}) where {W, T} = xor(x == y, Vec{W, Bool}(true))
@inline Base.:&(x::Vec{W, T}, y::Int) where {W, T} = x & Vec{W, T}(y)

for f in (:+, :-, :*, :/, :<, :<=)
    @eval @inline Base.$f(x::Vec{W, T}, y::Real) where {W, T} = $f(x, Vec{W, T}(y))
    @eval @inline Base.$f(x::Real, y::Vec{W, T}) where {W, T} = $f(Vec{W, T}(x), y)
end

@inline Base.:-(x::Vec{W, T}) where {W, T} = Vec{W, T}(-zero(T)) - x

function intrinsic(name::String, W::Int, T::Type, args::Symbol...)
    v, callee = llvm_name(W, T), "@llvm.$name.$(overload(W, T))"
    code = "%r = call $v $callee($(join(("$v %a$i" for i in eachindex(args)), ", ")))"
    declare = "declare $v $callee($(join(fill(v, length(args)), ", ")))"
    return llvm(
        code,
        Lanes{W, T},
        NTuple{length(args), Lanes{W, T}},
        (:($arg.lanes) for arg in args)...;
        declare,
    )
end

@generated Base.sqrt(x::Vec{W, T}) where {W, T <: Float} = intrinsic("sqrt", W, T, :x)
@generated Base.abs(x::Vec{W, T}) where {W, T <: Float} = intrinsic("fabs", W, T, :x)
@generated Base.floor(x::Vec{W, T}) where {W, T <: Float} = intrinsic("floor", W, T, :x)
@generated Base.round(x::Vec{W, T}) where {W, T <: Float} = intrinsic("rint", W, T, :x)
@generated Base.copysign(x::Vec{W, T}, y::Vec{W, T}) where {W, T <: Float} = intrinsic(
    "copysign",
    W,
    T,
    :x,
    :y,
)
@generated Base.muladd(x::Vec{W, T}, y::Vec{W, T}, z::Vec{W, T}) where {W, T <: Float} = intrinsic(
    "fmuladd",
    W,
    T,
    :x,
    :y,
    :z,
)
@generated function Base.fma(x::Vec{W, T}, y::Vec{W, T}, z::Vec{W, T}) where {W, T <: Float}
    return intrinsic("fma", W, T, :x, :y, :z)
end
@inline Base.muladd(x::Vec{W, T}, y::Vec{W, T}, z::Vec{W, T}) where {W, T <: Whole} = x * y + z

@generated function select(mask::Vec{W, Bool}, x::Vec{W, T}, y::Vec{W, T}) where {W, T}
    v = llvm_name(W, T)
    code = "%m = trunc <$W x i8> %a1 to <$W x i1>\n%r = select <$W x i1> %m, $v %a2, $v %a3"
    return llvm(
        code,
        Lanes{W, T},
        Tuple{Lanes{W, Bool}, Lanes{W, T}, Lanes{W, T}},
        :(mask.lanes),
        :(x.lanes),
        :(y.lanes),
    )
end

"A bit for each lane that is true, the first lane's lowest."
@generated function lane_bits(mask::Vec{W, Bool}) where {W}
    code = """%m = trunc <$W x i8> %a1 to <$W x i1>
        %b = bitcast <$W x i1> %m to i$W
        %r = zext i$W %b to i64"""
    return llvm(code, UInt64, Tuple{Lanes{W, Bool}}, :(mask.lanes))
end

"LLVM's instruction that converts a `T` to an `S`."
function cast_name(T::DataType, S::DataType)::String
    grows = sizeof(S) > sizeof(T)
    T === Bool && return S <: Float ? "uitofp" : "zext"
    T <: Float && return S <: Float ? (grows ? "fpext" : "fptrunc") : "fptosi"
    return S <: Float ? "sitofp" : grows ? "sext" : "trunc"
end

@generated function cast(::Type{S}, x::Vec{W, T}) where {S, W, T}
    name = cast_name(T, S)
    # Without `freeze`, a float past the integer's range would be undefined behaviour.
    from, to = llvm_name(W, T), llvm_name(W, S)
    code = "%c = $name $from %a1 to $to\n%r = freeze $to %c"
    return llvm(code, Lanes{W, S}, Tuple{Lanes{W, T}}, :(x.lanes))
end

@generated function bits_as(::Type{S}, x::Vec{W, T}) where {S, W, T}
    return llvm(
        "%r = bitcast $(llvm_name(W, T)) %a1 to $(llvm_name(W, S))",
        Lanes{W, S},
        Tuple{Lanes{W, T}},
        :(x.lanes),
    )
end

"The lanes `Order` (from 0) of `x` followed by `y`."
@generated function shuffle(x::Vec{W, T}, y::Vec{W, T}, ::Val{Order}) where {W, T, Order}
    v, order = llvm_name(W, T), join(("i32 $i" for i in Order), ", ")
    code = "%r = shufflevector $v %a1, $v %a2, <$(length(Order)) x i32> <$order>"
    return llvm(code, Lanes{length(Order), T}, NTuple{2, Lanes{W, T}}, :(x.lanes), :(y.lanes))
end

"Combine all lanes with `f`, by halves."
@generated function fold(f::F, x::Vec{W}) where {F, W}
    body, half = Expr(:block, Expr(:meta, :inline)), W ÷ 2
    while half >= 1
        push!(body.args, :(x = f(x, shuffle(x, x, Val($(ntuple(i -> xor(i - 1, half), W)))))))
        half ÷= 2
    end
    return :($(body.args...); x[1])
end

"Apply a scalar function to each lane."
@noinline function lanewise(f::F, xs::Vararg{Vec{W, T}, N}) where {F, W, T, N}
    return Vec(ntuple(i -> VecElement(@noinline f(map(x -> x[i], xs)...)), Val(W)))
end
