# The code that reads and plans a graph. It runs once for each program, so it is compiled with
# `-O0 -g0`, which takes half as long. No code that runs on every step may get into this image.
module HotLoopPlanner

using HotLoop: HotLoop

HotLoop.Engine.IS_OPTIMISING[] = false
HotLoop.run_workloads(HotLoop.rehearse_planner)

end
