"""Vector CPU kernels, written in Numba."""
