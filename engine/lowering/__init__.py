"""Turns a graph's nodes into steps over buffers, with the kernels that the devices offer.

May import: abi, errors, graph, jit_kernels, native, tasks, codegen, devices.
"""
