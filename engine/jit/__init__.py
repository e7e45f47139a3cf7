"""`tl.jit` and what it calls: regions of native code, the sites that run them, kernels and ops.

May import: graph, native, store, devices, plan, runtime, variants, lowering, reports, api, models.
"""
