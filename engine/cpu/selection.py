"""The ops whose results have sizes that depend on the data."""
