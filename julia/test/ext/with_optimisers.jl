const O = Base.require(Main, :Optimisers)

const RULES = [
    O.Descent(),
    O.Momentum(),
    O.Nesterov(),
    O.RMSProp(),
    O.RMSProp(; centred = true),
    O.Rprop(),
    O.Adam(),
    O.Lion(),
    O.RAdam(),
    O.AdaMax(),
    O.OAdam(),
    O.AdaGrad(),
    O.AdaDelta(),
    O.AMSGrad(),
    O.NAdam(),
    O.AdamW(; lambda = 0.1),
    O.AdaBelief(),
    O.SignDecay(),
    O.AccumGrad(3),
    O.OptimiserChain(O.ClipNorm(0.5), O.WeightDecay(0.1), O.ClipGrad(0.2), O.Adam()),
    O.OptimiserChain(O.OptimiserChain(O.ClipNorm(0.5, Inf), O.AccumGrad(2)), O.Adam()),
]

@testset "$rule takes the steps that Optimisers.jl does" for rule in RULES
    rng = Xoshiro(0)
    start, slopes = (; w = randn(rng, 3, 2)), (; w = randn(rng, 3, 2, 12))
    expected, tree = start, O.setup(rule, start)
    eager, memory = start, optimiser_state(rule, start)
    for slope in eachslice(slopes.w; dims = 3)
        tree, expected = O.update(tree, expected, (; w = slope))
        eager, memory = optimise(rule, eager, (; w = slope), memory)
    end
    @test close_values(eager, expected)
    # The rule may be a constant, or be `hyper`, whose numbers can change from run to run.
    for hyper in (nothing, rule)
        step((params, memory), g, given) = optimise(something(given, rule), params, g, memory),
            nothing
        state = deepcopy(start), optimiser_state(rule, start)
        run!(compile_loop(step, state; data = slopes, hyper), state; data = slopes, hyper)
        @test close_values(state[1], expected; rtol = 1.0e-9)
    end
end
