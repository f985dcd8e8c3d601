# Running compiled code, and comparing its results and errors with what is expected.

const FLOATS = (Float32, Float64)

"How many times the usual number of random cases to run."
const EFFORT = parse(Int, get(ENV, "HOTLOOP_TEST_EFFORT", "1"))

"""
The vector widths to test. Julia compiles every kernel anew for each, so the usual effort takes this
machine's and one more.
"""
const WIDTHS = let (; WIDTHS, native_width) = HotLoop.Engine
    EFFORT > 1 ? collect(WIDTHS) : [native_width(), native_width() == 16 ? 8 : 16]
end

"Call `f` with no cached derivatives, so that Enzyme really runs. Enzyme itself is kept."
function with_empty_cache(f)
    platform = dirname(dirname(HotLoop.enzyme_toolchain().library))
    return mktempdir() do folder
        symlink(realpath(platform), joinpath(folder, basename(platform)))
        withenv(f, "HOTLOOP_CACHE" => folder)
    end
end

"Small whole numbers. Their sums and products are exact in any order, so no tolerance is needed."
whole(rng, T, dims...) = convert(Array{T}, rand(rng, -4:4, dims))

compiled(f, args...; options...) = compile(f, args...; options...)(args...)

"Whether `agree` holds for each pair of matching leaves, and their sizes and types are the same."
function leaves_agree(agree, actual, expected)
    as, es = leaves(actual), leaves(expected)
    length(as) == length(es) || return false
    return all(
        size(a) == size(e) && eltype(a) == eltype(e) && agree(a, e)
        for (a, e) in zip(as, es)
    )
end

flat(x) = x isa Number ? [x] : vec(convert(Array, x))

same_values(actual, expected) = leaves_agree((a, e) -> flat(a) == flat(e), actual, expected)
same_bits(actual, expected) = leaves_agree((a, e) -> isequal(flat(a), flat(e)), actual, expected)

function close_values(actual, expected; rtol = 1.0e-12, atol = 0)
    return leaves_agree((a, e) -> isapprox(flat(a), flat(e); rtol, atol), actual, expected)
end

"One test set for each `name => f`: compiled, `f(args...)` gives what it gives on ordinary arrays."
function test_like_julia(cases, args...; agree = same_values, options...)
    @testset "$name" for (name, f) in cases
        @test agree(compiled(f, args...; options...), f(args...))
    end
end

"Test that `f` throws a `HotLoopError` whose message contains `text`."
function test_refused(f, text)
    error = try
        f()
    catch error
        error
    end
    @test error isa HotLoopError
    @test occursin(text, sprint(showerror, error))
end

"The `CheckError` that `f` throws, or else its result."
function result_or_failure(f)
    try
        return f()
    catch error
        error isa CheckError || rethrow()
        return error
    end
end

parts(loop) = [call for lane in loop.plan.lanes for job in lane for call in job.calls]
has_divided_work(loop) = any(call -> call.from > 0, parts(loop))

julia_command(code) = `$(Base.julia_cmd()) --startup-file=no --project=$(pkgdir(HotLoop)) -e $code`

"An operation of `IR.ELEMENTWISE` on traced vectors."
function applied(op, xs)
    return HotLoop.Tracer.traced(
        IR.apply(op, HotLoop.Tracer.nodes_of(collect(Any, xs))),
        [length(xs[1])],
    )
end
