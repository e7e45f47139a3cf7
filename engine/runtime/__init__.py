"""What a call owns while it runs a plan, and the Python side of the replay loop.

May import: abi, errors, graph, jit_kernels, native, tasks, devices, schedule, plan.
"""
