"""What is native of libraries other than NumPy's arrays: matrices, random draws and SciPy.

Nothing here imports SciPy. Its functions get their traced forms once the program has imported it.

May import: graph, ops, builders, tracing, numpy_api, lists.
"""
