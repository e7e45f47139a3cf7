"""From a graph to a running executable. Each subfolder is a stage, and `compiler.py` drives them.

May import: nothing. Its two modules are layers of their own.
"""
