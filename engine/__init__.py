"""From a graph to a running executable. Each subfolder is a stage, and `compiler.py` drives them.

May import: no other folder.
"""
