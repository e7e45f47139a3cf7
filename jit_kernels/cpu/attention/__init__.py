"""Attention that holds no matrix of scores.

Keys come in batches, and a running peak and total rescale what is already summed.

May import: jit_kernels, layouts, compiler, cpu.
"""
