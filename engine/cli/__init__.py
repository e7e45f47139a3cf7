"""The `thunkline` command.

May import: graph, store, native, api, models, loading.
"""
