"""The CUDA back end. Everything reaches a GPU through one table of driver functions."""
