"""Runs the PTX that would be shipped, on the CPU. See `driver.py`."""
