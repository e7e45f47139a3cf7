"""The CUDA back end. Everything reaches a GPU through one table of driver functions.

May import: abi, errors, graph, jit_kernels, native, tasks, codegen, devices, lowering, simulator.
"""
