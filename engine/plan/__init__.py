"""Writes a schedule as the tables that compiled code reads.

May import: abi, graph, native, tasks, devices, lowering, schedule.
"""
