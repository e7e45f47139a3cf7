"""Orders the steps over the host and the devices' streams, and finds each buffer's lifetime.

May import: graph, native, tasks, lowering.
"""
