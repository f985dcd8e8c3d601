const DI = Base.require(Main, :DifferentiationInterface)

@testset "AutoHotLoop(; compile = $compiles)" for compiles in (false, true)
    backend, x = HotLoop.AutoHotLoop(; compile = compiles), [1.0, 2.0]
    cubes(x) = x[1]^3 * x[2]
    @test DI.check_available(backend) && !DI.check_inplace(backend)
    @test DI.value_and_gradient(cubes, backend, x) == (2, [6, 1])
    @test DI.gradient!(cubes, zeros(2), backend, x) == [6, 1]
    @test DI.derivative(t -> [t^2, 3t], backend, 2.0) == [4, 3]
    @test DI.jacobian(x -> [x[1] * x[2], x[1], 1], backend, x) == [2 1; 1 0; 0 0]
    @test DI.pushforward(cubes, backend, x, ([1.0, 10],)) == (16,)
    @test DI.hessian(cubes, backend, x) == [12 3; 3 0]

    weighted(x, w) = sum(w .* x.^2)
    prepared = DI.prepare_gradient(weighted, backend, zero(x), DI.Constant(zero(x)))
    @test DI.gradient(weighted, prepared, backend, x, DI.Constant([3.0, 4])) == [6, 16]
end
