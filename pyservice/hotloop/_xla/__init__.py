"""The XLA back end: the same programs as the native engine runs, on a CUDA GPU or the CPU.

Julia prints a program as a StableHLO loop (`julia/src/xla`), and this folder compiles and runs that
through jaxlib, which is imported when a device is first asked for. State stays on the device
between calls, and is updated in place by donating its buffers.

- `clients`, `device`, `tensors`: jaxlib's clients, buffers and executables, and DLPack to torch.
- `resident`, `modules`: arrays that stay on a device, and the small modules that index them.
- `compiled`, `call`, `backend`: a program's executables, running them, and the models' interface.
- `loops`: whether a GPU runs a loop as a CUDA graph.
- `packing`, `wiring`, `tensor_call`: running a program on a caller's torch tensors, for `fuse`.
- `cuda_versions`: finds a torch and a plug-in that are for different versions of CUDA.
- `archive`, `exported`, `store`: programs as files, which run on a machine without Julia.
"""
