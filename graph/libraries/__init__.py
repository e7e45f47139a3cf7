"""The traced forms of `np.matrix`, random draws and SciPy.

Nothing here imports SciPy. Its functions get their traced forms once the program has imported it.

May import: graph, ops, builders, tracing, numpy_api, lists.
"""
