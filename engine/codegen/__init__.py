"""Writes the source of kernels: fused loops, and whole loops with their branches.

May import: abi, errors, graph, jit_kernels, native, tasks.
"""
