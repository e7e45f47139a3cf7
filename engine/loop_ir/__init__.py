"""The typed IR that every generated kernel is written in, with its builder, printer and verifier.

May import: nothing.
"""
