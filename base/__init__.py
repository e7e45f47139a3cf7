"""What every layer may import: dtypes, structures, the plan's tables and the operating system.

May import: errors.
"""
