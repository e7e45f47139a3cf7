"""`Executable`, the object that users call, with what functions and models share; `pack_offsets`.

May import: graph, jit_kernels, native, store, devices, plan, runtime, variants, tasks, reports,
compiler.
"""
