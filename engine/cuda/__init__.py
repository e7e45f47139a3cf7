"""The CUDA back end. Everything reaches a GPU through one table of driver functions.

May import: graph, jit_kernels, native, devices, tasks, codegen, targets, lowering, simulator.
"""
