"""The arithmetic: its NumPy specification, and its CPU and CUDA implementations."""
