"""What the compiler asks of a kind of device: its kernels, and how its steps become tasks.

May import: graph, devices, tasks.
"""
