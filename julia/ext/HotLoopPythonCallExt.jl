# PythonCall adds methods, such as `>(::Number, ::Py)`, that invalidate much of HotLoop's compiled
# code. Rehearsing again with it loaded keeps code that is valid beside it, so that a first call
# under juliacall need not compile it anew in every process.
module HotLoopPythonCallExt

using HotLoop: HotLoop
using PythonCall: PythonCall

HotLoop.rehearse_if_precompiling()

end
