# Fill the active environment for the Reactant back end:
#
#     julia --project=ENVIRONMENT reactant.jl JULIACALL_VERSION HOTLOOP_PROJECT_FILE
using Pkg
using TOML

juliacall, hotloop = ARGS
# HotLoop is no member of the environment, so Pkg would not apply its bounds.
bounds = TOML.parsefile(hotloop)["compat"]
bounded(name) = PackageSpec(; name, version = Pkg.Types.semver_spec(bounds[name]))
Pkg.add([
    PackageSpec(; name = "PythonCall", version = juliacall),
    bounded("Enzyme"),
    bounded("Reactant"),
])
Pkg.precompile(; strict = true)
