"""The public functions, and the objects that they make.

May import: abi, errors, pickles, graph, jit_kernels, native, tasks, devices, lowering, schedule,
plan, runtime, reports, compiler.
"""
