"""What lowering produces and the later stages read: buffers, slices, steps and sections.

May import: graph, native, plan.
"""
