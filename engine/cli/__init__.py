"""The `thunkline` command.

May import: native, api.
"""
