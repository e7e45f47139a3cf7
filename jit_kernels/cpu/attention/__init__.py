"""Fused attention, which never holds the whole matrix of scores.

Keys come in batches, and a running maximum and sum rescale the partial result (online softmax).

May import: jit_kernels, layouts, compiler, cpu.
"""
