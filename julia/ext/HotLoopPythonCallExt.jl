# PythonCall adds methods, such as `>(::Number, ::Py)`, that invalidate much of HotLoop's compiled
# code. Rehearsing again with it loaded keeps code that is valid beside it, so that a first call
# under juliacall need not compile it anew in every process.
module HotLoopPythonCallExt

using HotLoop: HotLoop
using PythonCall: PythonCall

# A user's own Julia code is compiled in each process anyway, so its workload is left out.
HotLoop.rehearse_if_precompiling(filter(!=(HotLoop.rehearse_tracing), HotLoop.WORKLOADS))

end
