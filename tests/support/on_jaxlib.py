"""The modules that Reactant.jl is given, run by the two tools that it is made of.

Enzyme's passes come from their wheel, and XLA from jaxlib. That checks the modules and the Julia
code that drives them. It says nothing of Reactant.jl itself, or of the extension that calls it.
"""

import functools
import json
import re
import subprocess

import jax
import numpy as np
from jax.extend import backend

import hotloop
from hotloop import _toolchain
from hotloop._toml import tomllib

# What Reactant 0.2.280 runs for `optimize = :only_enzyme`.
PIPELINE = (
    'mark-func-memory-effects,enzyme-batch,enzyme{postpasses="arith-raise{stablehlo=true},'
    "canonicalize,cse,canonicalize,remove-unnecessary-enzyme-ops,enzyme-simplify-math,"
    'canonicalize,cse,canonicalize,arith-raise{stablehlo=true}"},canonicalize,'
    "remove-unnecessary-enzyme-ops,enzyme-simplify-math,drop-unsupported-attributes,strip-debuginfo"
)
CAPACITY = 4  # Steps in one call of a module, so that a short run takes several.

JULIA = """
module OnJaxlib

using HotLoop, PythonCall, Random, Test
using HotLoop: Bridge, Tracer
Base.Experimental.@compiler_options optimize=0 infer=false  # This code runs once.

function plan(compile, capacity, recorded)
    return HotLoop.ReactantPlan(recorded, capacity) do text, examples
        run = compile(text)
        call(args) = PythonCall.GIL.@lock try
            results = run(pylist([pybytes(reinterpret(UInt8, x)) for x in args]))
            Any[pyconvert(Vector{UInt8}, x) for x in results]
        catch failure
            error(sprint(showerror, failure))  # A Python exception can be shown only under the GIL.
        end
        types = [[p.node.type for p in recorded.ports if HotLoop.XLA.is_result(p)]; Int32]
        typed(args) = Any[collect(reinterpret(T, x)) for (T, x) in zip(types, call(args))]
        HotLoop.Executable(copy, typed, identity)
    end
end

function load(compile, capacity, text)
    request = Bridge.TOML.parse(text)
    recorded = Bridge.RECIPES[request["recipe"]](request["options"])
    return sprint(Bridge.TOML.print, Bridge.hold(recorded, plan(compile, capacity, recorded)))
end

include(joinpath(pkgdir(HotLoop), "test", "ext", "device_loop.jl"))

function passes_of_device_loop(compile, capacity)
    function build(step, state; data, hyper)
        batch = Tracer.map_paths(HotLoop.one_step, "data", Any[data])
        recorded, outputs = Tracer.record(step, state, batch, hyper)
        skeleton = map_tree(_ -> nothing, (; state, data, hyper))
        planned = plan(compile, capacity, recorded)
        return HotLoop.CompiledLoop(recorded, planned, skeleton, [], outputs)
    end
    return (@testset "device loop" begin test_device_loop(build, 2capacity + 3) end).n_passed
end

end
"""
TYPES = {"i1": "bool", "i32": "int32", "i64": "int64", "f32": "float32", "f64": "float64"}


@functools.cache
def julia():
    hotloop.julia()
    from juliacall import Main

    return Main.seval(JULIA)


def derive(text: str) -> str:
    python, library = _toolchain.find_enzyme()
    script = _toolchain.julia_package() / "deps" / "differentiate.py"
    command = [python, "-I", "-S", script, library, PIPELINE]
    reply = subprocess.run(command, input=f"{text}\0", capture_output=True, text=True, check=True)
    # The wheel makes the entry point private.
    return reply.stdout.rstrip("\0").replace("func.func private @main(", "func.func @main(")


def compile_module(text: str):
    """A function from the bytes of each argument of `@main` to those of each result."""
    client = backend.get_backend("cpu")
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    executable = client.compile_and_load(derive(text), client.devices()[:1], options)
    signature = re.search(r"@main\((.*?)\) ->", text)[1]
    types = [TYPES[name] for name in re.findall(r"x(\w+)>", signature)]

    def run(arguments):
        with jax.enable_x64(True):
            arrays = [
                jax.device_put(np.frombuffer(data, dtype), client.devices()[0])
                for data, dtype in zip(arguments, types, strict=True)
            ]
            return [np.asarray(result).tobytes() for result in executable.execute(arrays)]

    return run


def load(fields, compile_module=compile_module):
    """The reply to a compile request, whose program then runs here."""
    lines = [f"{key} = {json.dumps(x)}" for key, x in fields.items() if x is not None]
    return tomllib.loads(julia().load(compile_module, CAPACITY, "\n".join(lines)))
