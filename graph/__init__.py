"""Graphs in pure Python: the IR, its ops and shape rules, the two front ends and the rewriter."""
