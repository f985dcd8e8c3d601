# Prints the most GFLOP/s that one core reaches in Float32 multiply-adds on registers alone.

using HotLoop.Engine: Vec, fold, native_width

@noinline function multiply_adds(::Val{W}, count::Int) where {W}
    a, b = Vec{W, Float32}(1.0f-9 * count), Vec{W, Float32}(0.5f0 + 1.0f-9 * count)
    sums = ntuple(i -> Vec{W, Float32}(i), Val(12))
    for _ in 1:count
        sums = map(x -> muladd(b, x, a), sums)
    end
    return fold(+, +(sums...))
end

const RESULT = Ref(0.0f0)

function gigaflops(width::Val{W}, count::Int) where {W}
    return 24W * count / 1.0e9 / @elapsed RESULT[] = multiply_adds(width, count)
end

println(maximum(_ -> gigaflops(Val(native_width()), 2_000_000), 1:100))
