"""Writes a schedule as a plan, and keeps what reports need to read that plan's binds.

May import: graph, native, store, plan, runtime, tasks, targets, lowering, schedule.
"""
