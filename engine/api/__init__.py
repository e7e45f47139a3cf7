"""The public functions, and the objects that they make.

May import: graph, jit_kernels, native, store, devices, plan, runtime, variants, tasks, lowering,
reports, compiler.
"""
