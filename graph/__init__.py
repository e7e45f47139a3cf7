"""Graphs in pure Python. This folder has the IR and symbolic sizes, which its subfolders build on.

May import: no other folder.
"""
