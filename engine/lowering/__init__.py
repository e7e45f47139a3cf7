"""Turns a graph's nodes into steps over buffers, with the kernels that the devices offer.

May import: graph, jit_kernels, native, devices, tasks, codegen, targets.
"""
