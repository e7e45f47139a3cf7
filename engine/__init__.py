"""From a graph to a running executable: lowering, scheduling, tables, code and the commands."""
