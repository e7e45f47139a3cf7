"""What lowering produces and the later stages read: buffers, slices, steps and sections.

May import: abi, errors, graph, native.
"""
