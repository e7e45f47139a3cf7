"""What `explain` and `profile` return.

May import: abi, errors, graph, tasks, schedule, plan, runtime.
"""
