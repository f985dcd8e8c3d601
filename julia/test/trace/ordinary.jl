# Base, LinearAlgebra and Statistics on traced values, and arguments as people declare them.

using Statistics: mean, std, var

const SQUARE = [0.0 2 -1 1; 3 1 4 -2; 1 -5 2 2; 2 1 1 3] ./ 3
positive(a) = Symmetric(a * a' + I)

const SMOOTH_FUNCTIONS = [
    "statistics" => a -> [f(a; dims) for f in (mean, var, std) for dims in (1, 2, :)],
    "statistics of a list" => a -> [f([a[1], a[2], a[7]]) for f in (mean, var, std)],
    "inverse trigonometry" => a -> [f.(a ./ 2) for f in (atan, asin, acos, asinh)],
    "more functions" => a -> [acosh.(a .+ 3), exp2.(a), cbrt.(a .+ 0.1), atan.(a, a' .+ 0.1)],
    "lengths" => a -> [hypot.(a, 2), hypot(a[2], a[3], a[4]), normalize(a[:, 2]), norm([a[2], 1])],
    "diagonals" => a -> [tr(a), diag(a, 1), diagm(a[:, 1]), triu(a), tril(a, -1), 2I - a],
    "structured products" =>
        a -> [Diagonal(a[:, 2]) * a, a * Symmetric(a), LowerTriangular(a) * a[1, :]],
    "solves" => a -> [a \ a[1, :], a \ [1.0 2; 3 4; 5 6; 7 8], SQUARE \ a, inv(a)],
    "triangular solves" => a -> [S(a + I) \ a for S in (LowerTriangular, UnitUpperTriangular)],
    "determinants" =>
        a -> [det(a), logabsdet(a)..., logdet(positive(a)), det([a[1] a[2]; a[3] a[4]])],
    "Cholesky" =>
        function (a)
            c = cholesky(positive(a))
            return [
                logdet(c),
                c \ a[:, 1],
                c.L * a[:, 2],
                Matrix(c.U),
                cholesky(positive(SQUARE)) \ a,
            ]
        end,
    "by size" => a -> [a[argmax(a)], a[argmin(a; dims = 2)][3], sort(a[3, :] .* (1:4); rev = true)],
    "running totals" => a -> [cumsum(a; dims = 2), cumsum(a[:, 1]), cumprod(a[:, 2])],
    "Cartesian indices" =>
        a -> [a[CartesianIndex.([2, 1, 3], 1:3)], a[CartesianIndices((2:3, 1:2))]],
    "images" =>
        function (a)
            y = HotLoop.convolution(
                reshape(a .+ sin.(SQUARE .+ (1:4)), 4, 4, 1, 1),
                reshape(a[1:8], 2, 2, 1, 2);
                pad = 1,
            )
            return [HotLoop.softmax(vec(HotLoop.max_pool(y, 2))), HotLoop.mean_pool(y, 2)]
        end,
]

as_arrays(values) = [y isa Real ? [y] : y for y in values]

@testset "functions of arrays agree with Julia's, and with finite differences" begin
    test_gradients([
        name => (xs -> weighted_total(as_arrays(f(xs[1]))), Any[copy(SQUARE)])
        for (name, f) in SMOOTH_FUNCTIONS
    ])
end

const CAPTURED = whole(Xoshiro(2), Float64, 3, 4)

test_like_julia(
    [
        "argmax" =>
            (x, i) -> (argmax(i), argmin(x[2, :]), Tuple(argmax(x)), findmax(i), sortperm(i)),
        "labels" => (x, i) -> (x[CartesianIndex.(i, 1:4)], getindex.(argmax(x; dims = 1), 1)),
        "a mask" => (x, i) -> x[CAPTURED .> 0],
        "captured arrays" =>
            (x, i) -> (CAPTURED[i, :], CAPTURED[i[1], 2], @view(CAPTURED[:, i[2]])),
        "rows by id" => (x, i) -> (sum(eachrow(x)[i]), sum(eachcol(CAPTURED)[i])),
        "integers" => (x, i) -> (2.0.^i, i .* true, mod1.(i, 2), i .% Int32(2), Int32.(i) .+ 1),
        "rounding" => (x, i) -> (round.(x ./ 8; digits = 1), mod.(x, 2.5), fma.(x, x, x)),
    ],
    whole(Xoshiro(1), Float64, 3, 4),
    [3, 1, 3, 2],
)

@testset "extremes and lengths at special values" begin
    @test compiled(argmax, [1, NaN, Inf, NaN]) == compiled(argmin, [1, NaN, -Inf, NaN]) == 2
    @test compiled(x -> hypot.(x, x), [0, 3.0e300, Inf]) ≈ [0, hypot(3.0e300, 3.0e300), Inf]
    @test gradient(hypot, 0.0, 0.0) == (0, 0)
    @test compiled(det, zeros(3, 3)) == 0
    @test_throws "singular" gradient(det, [1.0 2; 2 4])
    @test !compiled(a -> issuccess(cholesky(a; check = false)), [1.0 2; 2 1])
    @test_throws "singular" compiled(a -> a \ [1.0, 2], ones(2, 2))
    @test_throws "not positive definite" compiled(a -> logdet(cholesky(a)), [1.0 2; 2 1])
end

@testset "abstract signatures take traced values" begin
    picked(x::AbstractMatrix{<:Real}, id::Integer, scale::AbstractFloat) = scale * x[id]
    function loss(
        x::AbstractMatrix{<:AbstractFloat},
        ids::AbstractVector{<:Integer},
        flags::AbstractVector{Bool},
    )
        return sum(picked(x, id, x[1]) * flag for (id, flag) in collect(zip(ids, flags)))
    end
    @test compiled(loss, [2.0 3; 4 5], [4, 2, 3], [true, false, true]) == 16
end

struct Affine{W, B, F}
    weight::W
    bias::B
    activation::F
    width::Int
end
(layer::Affine)(x) = layer.activation.(layer.weight * x .+ layer.bias)[1:(layer.width)]

mutable struct Stack{T, M <: AbstractMatrix{T}}
    scale::M
    layers::Vector{Affine}
end

struct Logged
    value::Any
    Logged(value) = new(log(value))
end

struct Concrete
    weight::Vector{Float64}
end

@testset "structs and dictionaries are parameters" begin
    model = Stack([2.0;;], Affine[Affine([1.0 2; 3 4], [1.0, 1], abs2, 1)])
    loss(m::Stack) = sum(m.scale * m.layers[1]([1.0, 1]))
    grads = gradient(loss, model)
    @test grads isa typeof(model) && grads.scale == [16;;]
    @test grads.layers[1].weight == [16 16; 0 0] && grads.layers[1].activation === abs2
    @test gradient(x -> x.value^2, Logged(exp(3))).value ≈ 6
    @test gradient(d -> sum(d[:w]) * d[:b], Dict(:w => [1.0, 2], :b => 3.0)) ==
        Dict(:w => [3, 3], :b => 3)
    @test gradient(p -> sum(p.f.(p.w[1:(p.n)])), (; w = [3.0, 4], f = abs2, n = 1)) ==
        (; w = [6, 0], f = nothing, n = nothing)
    @test gradient((a, b) -> a * sum(b), 2.0, [3.0, 4]) == (7, [2, 2])

    function step(state, _, _)
        params, memory = optimise(
            Adam(0.5),
            state.params,
            gradient(loss, state.params),
            state.memory,
        )
        return (; params, memory), last_step(params)
    end
    state = (; params = model, memory = optimiser_state(Adam(0), model))
    @test run!(compile_loop(step, state), state).scale == model.scale ≈ [1.5;;]

    apply = compile(layer -> layer([1.0, 1]), model.layers[1])
    @test apply(Affine(ones(2, 2), ones(2), abs2, 1)) == [9]
    test_refused(() -> apply(Affine(ones(2, 2), ones(2), abs2, 2)), "argument.width was 1")
    test_refused(() -> gradient(x -> sum(x.weight), Concrete([1.0])), "`weight::Vector{Float64}`")
    @test leaves(model) == [model] && length(leaves(model; structs = true)) == 3
end

takes_vector(x::Vector) = sum(x)

function typed_local(x)
    total::Float64 = 0
    total += x[1]
    return total
end

@testset "an error names the line and the real cause: $cause" for (cause, line, f) in [
        ("`takes_vector` declares `x::Vector`", "takes_vector(x)", x -> takes_vector(x)),
        ("declared as `Float64`", "total += x[1]", typed_local),
        ("`if`, `while`", "x[1] > 0 ?", x -> x[1] > 0 ? x[1] : 0.0),
        ("`findall` needs", "findall", x -> sum(x[findall(>(0), x)])),
        ("length of a range", "1:argmax", x -> sum(x[1:argmax(x)])),
    ]
    for text in (cause, "ordinary.jl:", line)
        test_refused(() -> gradient(f, [1.0, 2]; backend = :trace), text)
    end
end
