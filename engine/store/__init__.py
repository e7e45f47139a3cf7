"""Weights, models and plans in the cache, by their content.

May import: native.
"""
