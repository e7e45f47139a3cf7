"""The interface that a kind of device fills, and the registry of those that have.

May import: jit_kernels, native.
"""
