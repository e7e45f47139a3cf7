"""What a call owns while it runs a plan, and the Python side of the replay loop.

May import: jit_kernels, native, devices, plan.
"""
