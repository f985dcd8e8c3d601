# Norms, structured matrices, and small dense solves. Elimination is written with whole rows and
# columns, so a matrix of size `n` takes `n` passes, and Enzyme differentiates those.

using LinearAlgebra: Cholesky, Diagonal, Hermitian, Symmetric, UniformScaling
using LinearAlgebra: LowerTriangular, UnitLowerTriangular, UnitUpperTriangular, UpperTriangular

"The largest matrix that is factorised."
const MAX_FACTORISED = 64

"Traced arrays, and ordinary arrays of traced numbers, such as `[a b; c d]`."
const Symbolic{N} = Union{TracedArray{<:Any, N}, Array{<:TracedNumber, N}}

function LinearAlgebra.norm(x::Symbolic, p::Real = 2)
    x = as_traced(x)
    p == 2 && return sqrt(sum(abs2, x))
    p == Inf && return float(maximum(abs, x))
    p == -Inf && return float(minimum(abs, x))
    p == 0 && return float(count(!iszero, x))
    total = float(sum(abs.(x).^p))
    return total^inv(oftype(total, p))
end

LinearAlgebra.normalize(x::Symbolic, p::Real = 2) = as_traced(x) ./ LinearAlgebra.norm(x, p)

"For each element of a matrix like `x`, its column less its row."
function diagonal_numbers(@nospecialize(x))
    return iota([1, size(x, 2)]) .- iota([size(x, 1), 1])
end

LinearAlgebra.diag(x::TracedMatrix, k::Integer = 0) = x[LinearAlgebra.diagind(size(x)..., k)]
LinearAlgebra.triu(x::TracedMatrix, k::Integer = 0) = ifelse.(diagonal_numbers(x) .>= k, x, false)
LinearAlgebra.tril(x::TracedMatrix, k::Integer = 0) = ifelse.(diagonal_numbers(x) .<= k, x, false)

function LinearAlgebra.tr(x::TracedMatrix)
    LinearAlgebra.checksquare(x)
    return sum(LinearAlgebra.diag(x))
end

function LinearAlgebra.diagm(x::TracedVector)
    return ifelse.(iota([length(x), 1]) .== iota([1, length(x)]), x, false)
end

function with_diagonal_added(x::TracedMatrix, λ::Real)
    LinearAlgebra.checksquare(x)
    return ifelse.(diagonal_numbers(x) .== 0, x .+ λ, x)
end
Base.:+(x::TracedMatrix, j::UniformScaling) = with_diagonal_added(x, j.λ)
Base.:-(j::UniformScaling, x::TracedMatrix) = with_diagonal_added(-x, j.λ)
Base.:+(x::Matrix{<:Native}, j::UniformScaling{<:TracedNumber}) = as_traced(x) + j

const Triangular = Union{LowerTriangular, UpperTriangular, UnitLowerTriangular, UnitUpperTriangular}
const Mirrored = Union{Symmetric, Hermitian}

is_upper(x::Triangular)::Bool = x isa Union{UpperTriangular, UnitUpperTriangular}

unwrapped(x::Diagonal) = is_symbolic(x) ? LinearAlgebra.diagm(as_traced(x.diag)) : x

function unwrapped(x::Triangular)
    is_symbolic(x) || return x
    half = (is_upper(x) ? LinearAlgebra.triu : LinearAlgebra.tril)(as_traced(parent(x)))
    is_unit = x isa Union{UnitLowerTriangular, UnitUpperTriangular}
    return is_unit ? ifelse.(diagonal_numbers(half) .== 0, true, half) : half
end

function unwrapped(x::Mirrored)
    is_symbolic(x) || return x
    stored = as_traced(parent(x))
    upper = x.uplo == 'U' ? stored : stored'
    return ifelse.(diagonal_numbers(upper) .>= 0, upper, upper')
end

"The size of a square matrix that is small enough to factorise."
function factorised_size(@nospecialize(a))::Int
    n = size(a, 1)
    n == size(a, 2) <= MAX_FACTORISED && return n
    rule = "Only square matrices of up to $MAX_FACTORISED rows can be solved or factorised"
    throw(HotLoopError("$rule, but this one has size $(size(a))."))
end

"""
Gaussian elimination with partial pivoting, on a square matrix and any columns to its right.
Returns each row of the upper factor from its diagonal on, and the sign of the permutation.
"""
function eliminated(a::TracedMatrix)
    rows, sign = Any[], 1
    while size(a, 1) > 1
        pivot = argmax(abs.(a[:, 1]))
        # Masks choose the row, since an index would add a check of its range to every pass.
        is_pivot = positions(a, size(a, 1)) .== pivot
        row = sum(ifelse.(is_pivot, a, false); dims = 1)
        rest = ifelse.(is_pivot, a[1:1, :], a)[2:end, :]
        a = rest[:, 2:end] .- (rest[:, 1] ./ row[1]) .* row[:, 2:end]
        sign = ifelse(pivot == 1, sign, -sign)
        push!(rows, row)
    end
    return push!(rows, a), sign
end

"Solve an upper triangular system, given each row from its diagonal on, and then its right side."
function back_substituted(rows::Vector{Any})
    solution = rows[end][:, 2:end] ./ rows[end][1]
    for row in Iterators.reverse(rows[1:(end - 1)])
        known = size(solution, 1)
        remainder = row[:, (known + 2):end] .- row[:, 2:(known + 1)] * solution
        solution = vcat(remainder ./ row[1], solution)
    end
    return solution
end

Base.@nospecializeinfer function solved(@nospecialize(a), @nospecialize(b))
    size(b, 1) == size(a, 1) || throw(DimensionMismatch("`\\` needs equal numbers of rows"))
    right = float.(as_traced(b))
    a isa Diagonal && return right ./ a.diag
    n, system = factorised_size(a), hcat(float.(as_traced(a)), right)
    # Read from its last row and column, a lower triangular matrix is an upper one.
    order = a isa Triangular && !is_upper(a) ? (n:-1:1) : (1:n)
    if a isa Triangular
        system = hcat(system[order, order], system[order, (n + 1):end])
    end
    rows = a isa Triangular ? Any[system[i:i, i:end] for i in 1:n] : eliminated(system)[1]
    check(Any[abs(row[1]) for row in rows] .!= as_traced(0), "a matrix is singular")
    return reshape(back_substituted(rows)[order, :], size(b))
end

"The pivots of a matrix and the sign of their permutation. Their product is its determinant."
function pivots_and_sign(@nospecialize(a))
    factorised_size(a)
    rows, sign = eliminated(float.(as_traced(a)))
    pivots = as_traced(Any[row[1] for row in rows])
    # Elimination divides by each pivot, so it has no gradient where one is zero.
    :gradient in current_trace().scopes && check(pivots .!= 0, "a matrix is singular")
    return pivots, sign
end

function determinant(@nospecialize(a))
    pivots, sign = pivots_and_sign(a)
    # After a pivot of zero, the later ones are NaN.
    return ifelse(any(iszero, pivots), false, sign * prod(pivots))
end

function log_and_sign(@nospecialize(a))
    pivots, parity = pivots_and_sign(a)
    is_singular = any(iszero, pivots)
    logarithm = sum(log, abs.(pivots))
    sign = ifelse(is_singular, false, parity * prod(Base.sign.(pivots)))
    return ifelse(is_singular, oftype(logarithm, -Inf), logarithm), sign
end

"Like LAPACK's, it reads only the upper triangle."
function cholesky_of(@nospecialize(a), is_checked::Bool)
    n, rest, rows, pivots = factorised_size(a), float.(as_traced(a)), Any[], Any[]
    for k in 1:n
        row = rest[1:1, :] ./ sqrt(last(push!(pivots, rest[1])))
        push!(rows, k == 1 ? row : hcat(fill(zero(pivots[1]), 1, k - 1), row))
        k < n && (rest = rest[2:end, 2:end] .- row[:, 2:end]' .* row[:, 2:end])
    end
    is_checked && check(as_traced(pivots) .> 0, "a matrix is not positive definite")
    return Cholesky(join_along(1, rows), 'U', 0)
end

const STRUCTURES = (
    Diagonal,
    Symmetric,
    Hermitian,
    LowerTriangular,
    UpperTriangular,
    UnitLowerTriangular,
    UnitUpperTriangular,
)
const SymbolicMirrored = Union{Symmetric{<:TracedNumber}, Hermitian{<:TracedNumber}}

for A in (Symbolic{2}, SymbolicMirrored)
    @eval begin
        Base.inv(a::$A) = solved(a, Matrix{Bool}(LinearAlgebra.I, size(a)) .* one(eltype(a)))
        LinearAlgebra.det(a::$A) = determinant(a)
        LinearAlgebra.logabsdet(a::$A) = log_and_sign(a)
        LinearAlgebra.logdet(a::$A) = ((logarithm, sign) = log_and_sign(a); logarithm + log(sign))
        LinearAlgebra.cholesky(a::$A; check::Bool = true) = cholesky_of(a, check)
    end
end

for B in (TracedVector, TracedMatrix)
    for A in (TracedMatrix, PlainMatrix)
        @eval Base.:\(a::$A, b::$B) = solved(a, b)
    end
    for S in STRUCTURES
        @eval Base.:\(a::$S{<:Real}, b::$B) = solved(a, b)
        @eval Base.:*(a::$S{<:Real}, b::$B) = a isa Diagonal ? a.diag .* b : product(a, b)
    end
    @eval Base.:\(c::Cholesky{<:Native}, b::$B) = solved(c.U, solved(c.L, b))
end
for B in (Vector{<:Real}, Matrix{<:Real})
    @eval Base.:\(a::Symbolic{2}, b::$B) = solved(a, b)
    for S in STRUCTURES
        @eval Base.:\(a::$S{<:TracedNumber}, b::$B) = solved(a, b)
        @eval Base.:*(a::$S{<:TracedNumber}, b::$B) = a * as_traced(b)
    end
end
for S in STRUCTURES
    @eval Base.:*(a::TracedMatrix, b::$S{<:Real}) = product(a, b)
    @eval Base.:+(a::$S{<:TracedNumber}, j::UniformScaling) = as_traced(a) + j
    @eval Broadcast.broadcastable(x::$S{<:TracedNumber}) = as_traced(x)
    for R in STRUCTURES
        @eval Base.:*(a::$S{<:TracedNumber}, b::$R{<:TracedNumber}) = product(a, b)
    end
end
for N in 1:2
    @eval Base.:\(a::Matrix{<:Native}, b::Array{<:TracedNumber, $N}) = solved(a, b)
end
Base.:\(c::Cholesky{<:TracedNumber}, b::AbstractVecOrMat) = solved(c.U, solved(c.L, b))
Base.inv(c::Cholesky{<:TracedNumber}) = c \
    (Matrix{Bool}(LinearAlgebra.I, size(c)) .* one(eltype(c)))
LinearAlgebra.issuccess(c::Cholesky{<:TracedNumber}) = all(LinearAlgebra.diag(c.factors) .> 0)
