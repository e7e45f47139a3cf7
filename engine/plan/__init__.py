"""A compiled variant as data, and the loader that readies one for compiled code.

May import: jit_kernels, native, devices.
"""
