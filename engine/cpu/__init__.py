"""The CPU's back end: the lowering function of each kernel, with its tiling.

May import: graph, jit_kernels, native, store, devices, plan, tasks, codegen, targets, lowering.
"""
