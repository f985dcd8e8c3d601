# What the recipes share. A recipe takes the options that Python sent, describes each array by its
# type and size, and traces a function of `Models` on those. Python's ids count from 0.

const Options = Dict{String, Any}

spec(type::DataType, dims::Int...) = ArraySpec(type, collect(Int, dims))
float_type(options::Options)::DataType = options["dtype"] == "float64" ? Float64 : Float32

"Trace `f(args)` as a program that keeps no state. `args` become its `hyper` ports."
function record_function(f, args)::Program
    step(state, _, hyper) = state, last_step(f(hyper))
    program, _ = Tracer.record(step, (;), (;), args)
    return program
end

"""
A mask of the first `count` of `size` places. Padding to `size` lets one program serve many counts.
"""
padding_mask(size::Int, count) = Tracer.positions(count, size) .<= count
