"""Writes kernels in the loop IR: fused loops, and whole loops with their branches.

May import: graph, jit_kernels, loop_ir, native, plan, tasks.
"""
