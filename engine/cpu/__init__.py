"""The CPU's back end: the lowering function of each kernel, with its tiling.

May import: abi, errors, graph, jit_kernels, native, tasks, codegen, devices, lowering.
"""
