"""Writes the source of kernels: fused loops, and whole loops with their branches.

May import: graph, jit_kernels, native, plan, tasks.
"""
