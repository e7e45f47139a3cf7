"""What `explain` and `profile` return.

May import: graph, native, runtime, tasks, schedule, assembly.
"""
