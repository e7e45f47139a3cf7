"""The `thunkline` command.

May import: errors, graph, native, api.
"""
